"""Writes the innermost loops of the products: a tile of sums that stays in the registers."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import product
from typing import Any

from numba.core import cgutils

from fedbloom.kernels.compiler import REGISTERS
from fedbloom.kernels.lanes import VECTOR, Code, instruction

ROWS, COLUMNS = (6 if REGISTERS == 32 else 3), 4  # the other registers hold the operands


def _sizes(code: Code, rows: Any, wide: Any) -> Iterator[tuple[int, int]]:
    """Each size of tile, while the code is being written for the branch that has that size."""
    builder = code.builder
    for height, width in product(range(1, ROWS + 1), (1, COLUMNS)):
        fits = builder.icmp_signed("==", rows, rows.type(height))
        with builder.if_then(builder.and_(fits, wide if width > 1 else builder.not_(wide))):
            yield height, width


class _Tile:
    """The sums of each left operand times each right one. An operand is an address."""

    def __init__(self, code: Code, lefts: list[Any], rights: list[Any], scalar: bool) -> None:
        self.code, self.lefts, self.rights, self.scalar = code, lefts, rights, scalar
        new = partial(cgutils.alloca_once_value, code.builder, VECTOR(None))
        self._sums = [[new() for _ in rights] for _ in lefts]

    def add(self, left_step: Any, right_step: Any, lanes: Any) -> None:
        code, builder = self.code, self.code.builder

        @cache
        def left(m: int) -> Any:
            address = code.at(self.lefts[m], left_step)
            return code.splat(builder.load(address)) if self.scalar else code.load(address, lanes)

        right = cache(lambda n: code.load(code.at(self.rights[n], right_step), lanes))
        pairs = [*product(range(len(self.lefts)), range(len(self.rights)))]
        # There are registers for all of the shorter side, and one of the longer.
        for m, n in sorted(pairs, key=lambda pair: pair[len(self.lefts) < COLUMNS]):
            place = self._sums[m][n]
            builder.store(code.multiply_add(left(m), right(n), builder.load(place)), place)

    def over(self, depth: Any, steps: Callable[[Any], tuple[Any, Any]], lanes: Any) -> None:
        self.code.repeat(depth, lambda k: self.add(*steps(k), lanes))

    def sums(self) -> list[list[Any]]:
        return [[*map(self.code.builder.load, row)] for row in self._sums]


@instruction()
def outer_tile(
    code: Code, rows: Any, wide: Any, lanes: Any, depth: Any, a: Any, down: Any, along: Any, b: Any,
    steps: Any, columns: Any, c: Any, c_rows: Any, c_columns: Any, add: Any,
) -> None:  # fmt: skip
    builder, at, item = code.builder, code.at, code.item
    for height, width in _sizes(code, rows, wide):
        only = lanes if width == 1 else None
        lefts = [at(a, builder.mul(down, down.type(m))) for m in range(height)]
        tile = _Tile(code, lefts, [at(b, item(columns, n)) for n in range(width)], scalar=True)
        tile.over(depth, lambda k: (builder.mul(along, k), item(steps, k)), only)
        sums, starts = tile.sums(), [at(c, item(c_rows, m)) for m in range(height)]
        shifts = [item(c_columns, n) for n in range(width)]
        with builder.if_else(add) as branches:
            for branch, adding in zip(branches, (True, False), strict=True):
                with branch:
                    for n, m in product(range(width), range(height)):
                        place, value = at(starts[m], shifts[n]), sums[m][n]
                        value = builder.fadd(value, code.load(place, only)) if adding else value
                        code.store(place, value, only)


@instruction()
def inner_tile(
    code: Code, rows: Any, wide: Any, lanes: Any, depth: Any, a: Any, a_rows: Any, a_steps: Any,
    b: Any, b_rows: Any, b_steps: Any, c: Any, down: Any,
) -> None:  # fmt: skip
    builder, at, item = code.builder, code.at, code.item

    def steps(k: Any) -> tuple[Any, Any]:
        return item(a_steps, k), item(b_steps, k)

    for height, width in _sizes(code, rows, wide):
        lefts = [at(a, item(a_rows, m)) for m in range(height)]
        tile = _Tile(code, lefts, [at(b, item(b_rows, n)) for n in range(width)], scalar=False)
        tile.over(depth, steps, None)
        with builder.if_then(cgutils.is_true(builder, lanes)):
            tile.add(*steps(depth), lanes)
        for m, totals in enumerate(map(code.totals, tile.sums())):
            place = at(c, builder.mul(down, down.type(m)))
            code.store(place, builder.fadd(totals, code.load(place, kind=totals.type)))
