"""Turns the PyTorch calls that a model makes into a chain of compiled layers, if they are one."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedbloom.kernels import limits
from fedbloom.kernels.chain import Call, Chain, Tap
from fedbloom.kernels.convolution import Block, Window
from fedbloom.kernels.dense import Linear, Stack
from fedbloom.kernels.elementwise import Activation, Dropout
from fedbloom.kernels.layer import Layer
from fedbloom.kernels.maps import Maps, Sides, Turn

_QUESTIONS = {"shape", "size", "__len__", "dim", "ndim", "dtype", "device"}
_RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
_RESHAPES |= {"contiguous", "float"}
_ACTIVATIONS = {"relu", "leaky_relu", "elu", "selu", "gelu", "silu", "mish", "tanh"}
_ENDINGS = {"log_softmax", "softmax", "sigmoid"}


class _NoChainError(BaseException):
    """Not an Exception, which the model might catch."""


def _need(condition: object) -> None:
    if not condition:
        raise _NoChainError


def record(
    function: Callable[[Tensor], Any], shape: Sequence[int], tap: Tensor | None = None
) -> Chain | None:
    """It is called on a blank tensor, and nothing is computed. An error is PyTorch's to explain.

    The chain has a `Tap` before the dense layer whose weight is `tap`.
    """
    with suppress(_NoChainError, Exception):
        recorder = _Recorder(shape)
        with recorder:
            _need(function(recorder.last) is recorder.last)
        return recorder.chain(tap)
    return None


class _Recorder(TorchFunctionMode):
    """A method for one of PyTorch's functions takes that one's arguments, but the input."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.last, self.examples, self.learning = _blank(shape), shape[0], torch.is_grad_enabled()
        self.shape, self.scores = tuple(shape), True  # before any ending
        self.layers: list[Block | Linear | Dropout | Activation] = []
        self.calls: list[Call] = []
        self.ending: list[Call] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = (
            (func.__self__ if func.__name__ == "__get__" else func).__name__,
            kwargs or {},
        )
        if name in _QUESTIONS:
            return func(*args, **kwargs)
        _need(args[0] is self.last and torch.is_grad_enabled() == self.learning)
        _need(not torch.is_autocast_enabled("cpu"))
        call = Call(func, args[1:], kwargs)
        if name in _ENDINGS or (self.ending and name in _RESHAPES):
            dimension = kwargs.get("dim", args[1] if len(args) > 1 else None)
            self.scores &= name == "log_softmax" and dimension in (1, -1)
            self.ending.append(call)
            self.last = call(self.last.zero_())
            return self.last
        _need(not self.ending)
        self.calls.append(call)
        if name in _RESHAPES:
            self.last = call(self.last)
            _need((len(self.last), self.last.dtype) == (self.examples, torch.float32))
        elif name in ("dropout", "dropout1d", "dropout2d"):
            self._dropout(call, *args[1:], **kwargs)
        elif name.rstrip("_") in _ACTIVATIONS:
            _need("out" not in kwargs)
            self._activation(
                name.rstrip("_"), call, name[-1] == "_" or kwargs.get("inplace", False)
            )
        elif name == "linear":
            self.last = _blank(self._linear(*args[1:], **kwargs))
        else:
            method: Any = {"conv": self._conv, "max_pool": self._max_pool}[name[:-2]]
            self.last = _blank(method({"1d": 1, "2d": 2}[name[-2:]], *args[1:], **kwargs))
        self.shape = tuple(self.last.shape)
        return self.last

    def _conv(
        self, dimensions: int, weight: Tensor, bias: Tensor | None = None, stride: Any = 1,
        padding: Any = 0, dilation: Any = 1, groups: int = 1,
    ) -> Sides:  # fmt: skip
        channels, inputs, *size = weight.shape
        kernel = Window(tuple(size), *_each(dimensions, stride, dilation))
        if isinstance(padding, str):
            reach = [gap * (n - 1) for n, gap in zip(size, kernel.dilation, strict=True)]
            _need(padding == "valid" or (padding == "same" and {*kernel.stride} == {1}))
            _need(padding == "valid" or not any(n % 2 for n in reach))
            padding = [n // 2 * (padding == "same") for n in reach]
        source = replace(self._maps(dimensions), border=_each(dimensions, padding, least=0)[0])
        _need((groups, inputs) == (1, source.channels))
        target = Maps(channels, kernel.places(source.padded), (0,) * dimensions)
        pool = Window.of_one_cell(dimensions)
        self.layers.append(Block(self.examples, source, _own(weight, bias), kernel, pool, target))
        return self.examples, channels, *target.sides

    def _max_pool(
        self, dimensions: int, kernel_size: Any, stride: Any = None, padding: Any = 0,
        dilation: Any = 1, ceil_mode: bool = False, return_indices: bool = False,
    ) -> Sides:  # fmt: skip
        _need(not (any(_each(dimensions, padding, least=0)[0]) or ceil_mode or return_indices))
        maps, whole = self._maps(dimensions), Window.of_one_cell(dimensions)
        block = self.layers[-1] if self.layers else None
        if not isinstance(block, Block) or (block.target, block.pool) != (maps, whole):
            self.layers.append(block := Block(self.examples, maps, [], None, whole, maps))
        block.pool = Window(*_each(dimensions, kernel_size, stride or kernel_size, dilation))
        block.target = replace(maps, sides=block.pool.places(maps.sides))
        return self.examples, maps.channels, *block.target.sides

    def _linear(self, weight: Tensor, bias: Tensor | None = None) -> Sides:
        _need(self.shape[1:] == weight.shape[1:] and weight.ndim == 2)
        self.layers.append(Linear(_own(weight, bias)))
        return self.examples, len(weight)

    def _activation(self, name: str, call: Call, inplace: bool) -> None:
        if name == "relu" and isinstance(before := self.layers[-1], Block | Linear):
            before.relu = True  # it commutes with a max pooling that may follow
        else:
            self.layers.append(Activation(call, inplace))
        self.last = _blank(self.shape)

    def _dropout(self, call: Call, p: float, training: bool, inplace: bool = False) -> None:
        _need(0 <= p <= 1)
        if training and p:
            shape = self.shape
            self.layers.append(Dropout(lambda: call(torch.ones(shape, dtype=torch.float32))))
            self.last = _blank(shape)

    def _maps(self, dimensions: int) -> Maps:
        _need(len(self.shape) == 2 + dimensions)
        return Maps(self.shape[1], self.shape[2:], (0,) * dimensions)

    def chain(self, tap: Tensor | None) -> Chain:
        _need(limits.allow(self.layers, self.examples))
        layers: list[Any] = []
        held: Maps | None = None  # None while examples are rows
        for i, layer in enumerate([*self.layers, None]):
            if isinstance(layer, Dropout):
                layer.arrange = Turn(held, self.examples, True).to_maps if held else layer.arrange
            elif isinstance(layer, Activation):
                pass
            elif held != (wanted := layer.source if isinstance(layer, Block) else None):
                layers += [Turn(held, self.examples, inward=False)] if held else []
                layers += [Turn(wanted, self.examples, inward=True)] if wanted else []
                held = None
            if isinstance(layer, Block):
                reader = next(
                    (x for x in self.layers[i + 1 :] if isinstance(x, Block | Linear)), None
                )
                if isinstance(reader, Block) and reader.source.holds(layer.target):
                    layer.target = reader.source  # with the border that it needs
                held = layer.target
            layers += [Tap()] if isinstance(layer, Linear) and layer.parameters[0] is tap else []
            layers += [layer] if layer else []
        _need(sum(type(layer) is Tap for layer in layers) == (tap is not None))
        stacked: list[Layer] = []
        for kind, (*run,) in groupby(layers, type):
            stacked += [Stack(self.examples, run)] if kind is Linear else run
        return Chain(stacked, self.shape, self.calls, self.ending, self.scores)


def _blank(shape: Sequence[int]) -> Tensor:
    _need(min(shape) > 0)
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def _each(dimensions: int, *values: Any, least: int = 1) -> list[Sides]:
    """A number for each dimension, from one or from as many."""
    found = [tuple(v) if isinstance(v, tuple | list) else (v,) for v in values]
    found = [v * dimensions if len(v) == 1 else v for v in found]
    _need(all(len(v) == dimensions and {*map(type, v)} == {int} and min(v) >= least for v in found))
    return found


def _own(weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    parameters = [weight] if bias is None else [weight, bias]
    _need(bias is None or bias.shape == weight.shape[:1])
    for p in parameters:
        _need(type(p) is nn.Parameter and p.is_cpu and p.dtype == torch.float32)
        _need(p.is_contiguous() and p.numel())
    return parameters
