"""Each kernel against PyTorch in float64. Small whole numbers make many ties, and exact sums."""

import copy
import math
import os
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fedbloom.algorithms.rule import Correction
from fedbloom.kernels import compiler, limits
from fedbloom.kernels.descent import Descent
from fedbloom.kernels.entropy import cross_entropy
from fedbloom.kernels.recorder import record

ODD = [math.nan, math.inf, -math.inf]


def chain_of(model, inputs):
    with patch.object(limits, "allow", lambda *_: True):  # also where PyTorch is the faster
        return record(model, inputs.shape)


@st.composite
def problems(draw, odd=False):
    """A model and a batch, which ends ragged for most widths of vector."""

    def some(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(dimensions))

    def add(*new):
        nonlocal sample
        try:
            sample = nn.Sequential(*new)(sample)
        except RuntimeError:  # nothing is left of the maps
            return
        layers.extend(new)

    def finish(*steps):
        for step in draw(st.permutations([step for step in steps if draw(st.booleans())])):
            add(step)

    dimensions, layers = draw(st.integers(0, 2)), []
    shape = draw(st.integers(1, 9 if dimensions else 70)), *some(1, 14)
    sample = torch.zeros(1, *shape)
    for _ in range(draw(st.integers(1, 3)) if dimensions else 0):
        conv, pool, whole = (
            getattr(nn, f"{k}{dimensions}d") for k in ("Conv", "MaxPool", "Dropout")
        )
        options = some(1, 5), some(1, 2), some(0, 2), some(1, 2), 1, draw(st.booleans())
        add(conv(sample.shape[1], draw(st.integers(1, 14)), *options))
        if layers:
            finish(nn.ReLU(), pool(some(1, 3), some(1, 3), 0, some(1, 2)), whole(), nn.Dropout())
    for _ in range(draw(st.integers(0 if layers else 1, 2))):
        add(nn.Flatten(), nn.Linear(sample.numel(), draw(st.integers(1, 40)), draw(st.booleans())))
        finish(nn.ReLU(), nn.Dropout(), nn.LeakyReLU(0.5))
    model = nn.Sequential(*layers)
    torch.manual_seed(draw(st.integers(0, 99)))
    inputs = torch.randint(-2, 3, (draw(st.integers(1, 37)), *shape)).float()
    for parameter in model.parameters():
        parameter.data = torch.randint(-1, 2, parameter.shape).float()
    for _ in range(draw(st.integers(1, 3)) if odd else 0):
        values = draw(st.sampled_from([inputs, inputs, *model.parameters()])).data.view(-1)
        values[draw(st.integers(0, len(values) - 1))] = draw(st.sampled_from(ODD))
    return model, inputs


def output_and_gradients(function, model, inputs):
    torch.manual_seed(0)
    output = function(inputs := inputs.clone().requires_grad_())
    seed = torch.randint(-2, 3, output.shape).to(output)
    return output, *torch.autograd.grad(output, [inputs, *model.parameters()], seed)


@pytest.mark.parametrize("odd", [False, True], ids=["finite", "nan-and-infinity"])
@settings(max_examples=150)
@given(data=st.data())
def test_outputs_and_gradients_are_pytorchs(odd, data):
    model, inputs = data.draw(problems(odd))
    twin = copy.deepcopy(model).double()
    found = output_and_gradients(chain_of(model, inputs), model, inputs)
    for ours, theirs in zip(found, output_and_gradients(twin, twin, inputs.double()), strict=True):
        largest = theirs.nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close(
            ours.double(), theirs, rtol=0, atol=1e-6 * largest, equal_nan=True
        )


@given(problem=problems(), data=st.data())
def test_whole_steps_are_those_of_sgd_with_clipping_and_a_correction(problem, data):
    (model, inputs), maybe = problem, lambda value: data.draw(st.sampled_from([0, value]))
    twin, chain = copy.deepcopy(model).double(), chain_of(model, inputs)
    options = {"lr": 0.1, "momentum": maybe(0.9), "weight_decay": maybe(0.1)}
    bound, pull, shifted = maybe(1.0), maybe(0.5), maybe(1)
    ours, theirs = ([*m.parameters()] for m in (model, twin))
    anchor, shift, sums = ([torch.randn_like(p) for p in ours] for _ in range(3))
    expected_sums = [s.double() for s in sums]
    correction = Correction(pull, anchor * bool(pull), shift * shifted, sums * shifted)
    optimizer, plain = torch.optim.SGD(ours, **options), torch.optim.SGD(theirs, **options)
    for a, b in zip(ours, theirs, strict=True):  # as after an earlier step
        optimizer.state[a]["momentum_buffer"] = (velocity := torch.randn_like(a))
        plain.state[b]["momentum_buffer"] = velocity.double()
    groups = dict.fromkeys(range(len(ours)), optimizer.param_groups[0])
    descent = Descent(optimizer, ours, groups, correction)
    assert descent.takes(chain)
    seed = torch.randint(-2, 3, chain.shape).float()

    torch.manual_seed(0)
    descent.step(chain, chain.forward(inputs)[1], seed.flatten().numpy().copy(), bound)
    torch.manual_seed(0)
    twin(inputs.double()).backward(seed.double())
    nn.utils.clip_grad_norm_(theirs, bound or math.inf)
    for y, x, c, total in zip(theirs, anchor, shift, expected_sums, strict=True):
        total += shifted * y.grad
        y.grad += pull * (y.detach() - x) + shifted * c
    plain.step()
    for found, expected in zip(ours + sums, theirs + expected_sums, strict=True):
        atol = 1e-5 * (1 + expected.abs().max().item())
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=atol)


@given(st.integers(1, 20), st.integers(2, 40), st.sampled_from([1, 100, *ODD]), st.integers(0, 99))
def test_cross_entropy_is_pytorchs(examples, classes, extreme, seed):
    torch.manual_seed(seed)
    scores, labels = torch.randn(examples, classes), torch.randint(classes, (examples,))
    scores[seed % examples, seed % classes] = extreme
    chain = chain_of(nn.Linear(1, classes), torch.zeros(examples, 1))
    loss, gradient = cross_entropy(chain, scores.flatten().numpy(), labels)
    expected = nn.functional.cross_entropy(scores := scores.double().requires_grad_(), labels)
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5, abs=1e-6, nan_ok=True)
    found = torch.from_numpy(gradient).double()
    torch.testing.assert_close(found, scores.grad.flatten(), rtol=0, atol=1e-6, equal_nan=True)


def test_rows_longer_than_a_pass_of_the_inner_product():
    for width in (128 * compiler.LANES + extra for extra in (-1, 0, 1, 128 * compiler.LANES + 3)):
        model, inputs = nn.Linear(width, 5), torch.rand(7, width)
        torch.testing.assert_close(chain_of(model, inputs)(inputs), model(inputs))


NARROWER = {8: ("haswell", "+avx,+avx2,+fma"), 4: ("x86-64", "+sse2")}


@pytest.mark.parametrize("lanes", NARROWER)
def test_on_a_narrower_cpu(lanes):
    if lanes >= compiler.LANES:
        pytest.skip("This CPU is no wider.")
    env = dict(zip(["NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES"], NARROWER[lanes], strict=True))
    script = f"""
import sys, pytest
from fedbloom.kernels.compiler import LANES
assert LANES == {lanes}
sys.exit(pytest.main([{__file__!r}, "-q", "-k", "not narrower", "-p", "no:cacheprovider"]))"""
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | env, capture_output=True)
    assert done.returncode == 0, done.stdout.decode()[-3000:] + done.stderr.decode()[-3000:]
