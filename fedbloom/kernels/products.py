"""The two matrix products that all layers are made of.

Operands are flat arrays, and tables of offsets say where their vectors lie. So a convolution
reads its patches in place, whatever its size, stride and padding.
"""

from fedbloom.kernels.compiler import LANES, Floats, Offsets, compiled
from fedbloom.kernels.tiles import COLUMNS, ROWS, inner_tile, outer_tile

_DEPTH = 128  # steps of an inner product at a time, so that its operands stay in the cache


@compiled
def outer(
    a: Floats, down: int, along: int, b: Floats, steps: Offsets, columns: Offsets, last: int,
    c: Floats, c_rows: Offsets, c_columns: Offsets, add: bool,
) -> None:  # fmt: skip
    """The vector at c_rows[m] + c_columns[n] of c becomes, or gains, the sum over k of
    a[m * down + k * along] times the vector at steps[k] + columns[n] of b.

    In the last column the vectors have only `last` lanes.
    """
    n, height = 0, len(c_rows)
    while n < len(columns):
        wide = n + COLUMNS <= len(columns) - (last < LANES)
        m, lanes = 0, last if n == len(columns) - 1 else LANES
        for tiles in range(-(-height // ROWS), 0, -1):
            rows = (height - m) // tiles
            outer_tile(
                rows, wide, lanes, len(steps), a[m * down :], down, along, b, steps, columns[n:],
                c, c_rows[m:], c_columns[n:], add,
            )  # fmt: skip
            m += rows
        n += COLUMNS if wide else 1


@compiled
def inner(
    a: Floats, a_rows: Offsets, a_steps: Offsets, b: Floats, b_rows: Offsets, b_steps: Offsets,
    last: int, c: Floats,
) -> None:  # fmt: skip
    """c[m, n] gains the sum over k of <a[a_rows[m] + a_steps[k]], b[b_rows[n] + b_steps[k]]>.

    In the last step the vectors have only `last` lanes.
    """
    height, width = len(a_rows), len(b_rows)
    for k in range(0, len(a_steps), _DEPTH):
        n, depth = 0, min(_DEPTH, len(a_steps) - k)
        lanes = last % LANES if k + depth == len(a_steps) else 0
        while n < width:
            m, wide = 0, n + COLUMNS <= width
            for tiles in range(-(-height // ROWS), 0, -1):
                rows = (height - m) // tiles
                inner_tile(
                    rows, wide, lanes, depth - (lanes > 0), a, a_rows[m:], a_steps[k:],
                    b, b_rows[n:], b_steps[k:], c[m * width + n :], width,
                )  # fmt: skip
                m += rows
            n += COLUMNS if wide else 1
