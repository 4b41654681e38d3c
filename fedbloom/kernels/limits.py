"""Where the kernels are faster than PyTorch. By shapes alone: timing them would not repeat.

`benchmarks/kernels.py` times both sides of each limit.
"""

import math
from collections.abc import Sequence

import torch

from fedbloom.kernels.compiler import LANES
from fedbloom.kernels.convolution import Block
from fedbloom.kernels.dense import Dense

# In multiplications, of one pass forward.
_WASTED = 500_000 * LANES  # on empty lanes: as long as PyTorch's calls take by themselves
_SMALL = 20_000_000  # a step that further threads cannot speed up


def allow(layers: Sequence[object], examples: int) -> bool:
    convolutions = sum(_convolution(layer) for layer in layers if isinstance(layer, Block))
    dense = sum(layer.weight.size for layer in layers if isinstance(layer, Dense))
    empty, work = -examples % LANES, examples * (convolutions + dense)
    if torch.get_num_threads() > 1 and work * torch.get_num_threads() > 8 * _SMALL:
        return False
    if 4 * empty > examples and empty * convolutions > _WASTED:
        return False
    # PyTorch's own matrix products catch up at large batches.
    return bool(layers) and (examples <= 64 or examples * dense <= _SMALL or dense < convolutions)


def _convolution(block: Block) -> int:
    if not block.kernel:
        return 0
    return block.parameters[0].numel() * math.prod(block.kernel.places(block.source.padded))
