"""A vector register as a value in compiled code. Numba has no such type, but LLVM has."""

import operator
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import (
    intrinsic,
    lower_builtin,
    models,
    register_model,
    type_callable,
)

from fedbloom.core.wire import Vector
from fedbloom.kernels.compiler import LANES

VECTOR, _INDEX = ir.VectorType(ir.FloatType(), LANES), ir.IntType(32)


class _Register(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any) -> None:
        self.in_llvm = ir.VectorType(element, LANES)
        super().__init__(str(self.in_llvm))


register_model(_Register)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.in_llvm))
_FLOATS, _FLAGS = _Register(ir.FloatType()), _Register(ir.IntType(1))


def aligned(*shape: int) -> Vector:
    """An array whose first value begins a cache line, which NumPy's need not."""
    return torch.empty(shape, dtype=torch.float32, device="cpu").numpy()


class Code:
    """Writes vector instructions. An array is the address of its first value."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def repeat(self, count: Any, body: Callable[[Any], None]) -> None:
        """A loop that LLVM must not unroll, as it would then run out of registers."""
        with cgutils.for_range(self.builder, count) as loop:
            body(loop.index)
            end = self.builder.block
        module = self.builder.module
        rolled = module.add_metadata(["llvm.loop.unroll.disable"])
        hints = module.add_metadata([end.name, rolled])
        hints.operands = (hints, rolled)  # LLVM wants it to name itself
        end.terminator.set_metadata("llvm.loop", hints)

    def at(self, array: Any, index: Any) -> Any:
        return self.builder.gep(array, [cgutils.intp_t(index) if type(index) is int else index])

    def item(self, array: Any, index: Any) -> Any:
        return self.builder.load(self.at(array, index))

    def load(self, address: Any, lanes: Any = None, kind: Any = VECTOR) -> Any:
        """Only the first `lanes`, if that is given, and zeros for the others."""
        address = self.builder.bitcast(address, kind.as_pointer())
        if lanes is None:
            return self.builder.load(address, align=4)
        return self._call("masked.load", kind, address, _INDEX(4), self.first(lanes), kind(None))

    def store(self, address: Any, value: Any, lanes: Any = None) -> None:
        address = self.builder.bitcast(address, value.type.as_pointer())
        if lanes is None:
            self.builder.store(value, address, align=4)
        else:
            self._call("masked.store", ir.VoidType(), value, address, _INDEX(4), self.first(lanes))

    def first(self, lanes: Any) -> Any:
        count = self.splat(self.builder.trunc(lanes, _INDEX))
        return self.builder.icmp_signed("<", count.type([*range(LANES)]), count)

    def splat(self, value: Any) -> Any:
        one = self.builder.insert_element(ir.VectorType(value.type, 1)(None), value, _INDEX(0))
        return self.shuffle(one, one, [0] * LANES)

    def shuffle(self, a: Any, b: Any, order: Sequence[int]) -> Any:
        return self.builder.shuffle_vector(a, b, ir.VectorType(_INDEX, len(order))([*order]))

    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        return self._call("fmuladd", VECTOR, a, b, c)

    def riffle(self, vectors: list[Any]) -> list[list[Any]]:
        """Each of the first half interleaved with its match in the second, as two vectors."""
        half, order = len(vectors) // 2, [i // 2 + i % 2 * LANES for i in range(2 * LANES)]
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        return [[self.shuffle(*p, order[:LANES]), self.shuffle(*p, order[LANES:])] for p in pairs]

    def totals(self, vectors: list[Any]) -> Any:
        """A vector of each one's sum, for 1, 2 or 4 of them."""
        count = len(vectors)
        while len(vectors) > 1:
            vectors = [self.builder.fadd(*pair) for pair in self.riffle(vectors)]
        (sums,) = vectors
        while (half := sums.type.count // 2) >= count:
            low, high = (self.shuffle(sums, sums, range(i, i + half)) for i in (0, half))
            sums = self.builder.fadd(low, high)
        return sums

    def _call(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        name = f"llvm.{name}.v{LANES}f32{'.p0' * name.startswith('masked')}"
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, arguments)


def instruction(result: Any = types.void) -> Callable[[Callable[..., Any]], Any]:
    """Makes `write(code, *values)` a function for compiled code, which calls it with the values."""

    def define(write: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            values = [
                context.make_array(kind)(context, builder, value).data
                if isinstance(kind, types.Array)
                else value
                for kind, value in zip(signature.args, values, strict=True)
            ]
            return write(Code(builder), *values)

        return intrinsic(wraps(write)(lambda _, *kinds: (result(*kinds), generate)))

    return define


@intrinsic  # type: ignore[untyped-decorator]
def floats_at(_: Any, address: Any, size: Any) -> Any:
    """An array over that memory. It is empty if the address is 0."""
    kind = types.float32[::1]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (address, size), width = values, cgutils.intp_t(4)
        array = context.make_array(kind)(context, builder)
        data = builder.inttoptr(address, array.data.type)
        size = builder.select(cgutils.is_true(builder, address), size, size.type(0))
        context.populate_array(
            array, data=data, shape=[size], strides=[width], itemsize=width, meminfo=None
        )
        return array._getvalue()

    return kind(types.int64, types.int64), generate


@instruction(_FLOATS)
def load(code: Code, array: Any, index: Any) -> Any:
    return code.load(code.at(array, index))


@instruction()
def store(code: Code, array: Any, index: Any, value: Any) -> None:
    code.store(code.at(array, index), value)


@instruction(_FLOATS)
def splat(code: Code, number: Any) -> Any:
    return code.splat(number)


@instruction(_FLAGS)
def first(code: Code, lanes: Any) -> Any:
    return code.first(lanes)


@instruction(_FLOATS)
def where(code: Code, flags: Any, yes: Any, no: Any) -> Any:
    return code.builder.select(flags, yes, no)


@instruction(types.float32)
def total(code: Code, value: Any) -> Any:
    return code.builder.extract_element(code.totals([value]), _INDEX(0))


@instruction()
def transpose(code: Code, source: Any, reads: Any, target: Any, writes: Any) -> None:
    """A square: from the vectors at the first LANES of `reads`, to those at `writes`."""
    vectors = [code.load(code.at(source, code.item(reads, i))) for i in range(LANES)]
    for _ in range(LANES.bit_length() - 1):
        vectors = [vector for pair in code.riffle(vectors) for vector in pair]
    for i, vector in enumerate(vectors):
        code.store(code.at(target, code.item(writes, i)), vector)


def _operator(symbol: Any, operand: Any, result: Any, write: Callable[..., Any]) -> None:
    type_callable(symbol)(lambda _: lambda a, b: result if a == b == operand else None)
    lower_builtin(symbol, operand, operand)(lambda _, builder, __, pair: write(builder, *pair))


_operator(operator.add, _FLOATS, _FLOATS, ir.IRBuilder.fadd)
_operator(operator.mul, _FLOATS, _FLOATS, ir.IRBuilder.fmul)
_operator(operator.or_, _FLAGS, _FLAGS, ir.IRBuilder.or_)
_operator(operator.gt, _FLOATS, _FLAGS, lambda builder, *p: builder.fcmp_ordered(">", *p))
_operator(operator.le, _FLOATS, _FLAGS, lambda builder, *p: builder.fcmp_ordered("<=", *p))
_operator(operator.ne, _FLOATS, _FLAGS, lambda builder, *p: builder.fcmp_unordered("!=", *p))
