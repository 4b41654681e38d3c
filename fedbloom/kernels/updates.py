"""The arithmetic of a step of SGD, with a rule's correction.

For each parameter, `addresses` has a row: of its values, velocity, anchor, shift and gradient sum,
or 0 for one that takes no part. `numbers` has four: the rate, momentum, weight decay and pull.
"""

from fedbloom.core.wire import Vector
from fedbloom.kernels.compiler import Floats, Offsets, Table, compiled
from fedbloom.kernels.dense import BIAS, LAST, PLACE, VECTORS, WIDTH, Factors
from fedbloom.kernels.lanes import floats_at
from fedbloom.kernels.products import outer


@compiled
def descend(g: Floats, scale: float, start: int, i: int, addresses: Table, numbers: Floats) -> None:
    """For parameter i's values from `start` on. Each loop is simple, so that LLVM vectorises it."""
    rate, momentum, decay, pull = numbers[4 * i : 4 * i + 4]
    y, velocity, anchor, shift, gradient_sum = (
        floats_at(addresses[i, 0], start + len(g))[start:],
        floats_at(addresses[i, 1], start + len(g))[start:],
        floats_at(addresses[i, 2], start + len(g))[start:],
        floats_at(addresses[i, 3], start + len(g))[start:],
        floats_at(addresses[i, 4], start + len(g))[start:],
    )
    for j in range(len(g) if scale != 1 else 0):
        g[j] *= scale
    for j in range(len(gradient_sum)):
        gradient_sum[j] += g[j]
    for j in range(len(anchor)):
        g[j] += pull * (y[j] - anchor[j])
    for j in range(len(shift)):
        g[j] += shift[j]
    for j in range(len(g) if decay else 0):
        g[j] += decay * y[j]
    for j in range(len(velocity)):
        velocity[j] = momentum * velocity[j] + g[j]
        y[j] -= rate * velocity[j]
    for j in range(len(g) - len(velocity)):
        y[j] -= rate * g[j]


def descend_stack(
    g: Factors, scale: float, positions: Vector, addresses: Vector, numbers: Vector
) -> None:
    """`positions` are those of the stack's parameters."""
    _stack(
        g.x,
        g.outputs,
        g.deltas,
        g.stack.block(),
        *g.stack.form,
        scale,
        positions,
        addresses,
        numbers,
    )


@compiled
def _stack(
    x: Floats, outputs: Floats, deltas: Floats, block: Floats, examples: int, table: Table,
    starts: Table, vectors: Offsets, scale: float, positions: Offsets, addresses: Table,
    numbers: Floats,
) -> None:  # fmt: skip
    """A gradient d'x exists only a `block` at a time, which never leaves the cache."""
    for layer in range(1, len(table)):
        below, width, d = table[layer - 1], table[layer, WIDTH], deltas[table[layer, PLACE] :]
        rows, row, last = starts[layer - 1], vectors[: below[VECTORS]], below[LAST]
        i, positions = positions[0], positions[1:]
        if table[layer, BIAS]:
            descend(d[examples * width :][:width], scale, 0, positions[0], addresses, numbers)
            positions = positions[1:]
        bare = not (
            addresses[i, 1] | addresses[i, 2] | addresses[i, 3] | addresses[i, 4]
            or numbers[4 * i + 2]
        )
        for j in range(examples * width):
            d[j] *= -numbers[4 * i] * scale if bare else scale
        if bare:  # the product goes straight into the weight
            y = floats_at(addresses[i, 0], width * below[WIDTH])
            outer(d, 1, width, x, rows[:examples], row, last, y, rows[:width], row, True)
        most = len(block) // below[WIDTH]
        for first in range(0, 0 if bare else width, most):
            count = min(most, width - first)
            outer(
                d[first:], 1, width, x, rows[:examples], row, last, block, rows[:count], row, False
            )
            descend(block[: count * below[WIDTH]], 1.0, rows[first], i, addresses, numbers)
        x = outputs[table[layer, PLACE] :]
