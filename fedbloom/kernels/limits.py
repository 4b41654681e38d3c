"""Where the kernels are faster than PyTorch. By shapes alone: timing them would not repeat.

`benchmarks/kernels.py` times both sides of those on the batch size.
"""

import math
from collections.abc import Sequence

import torch

from fedbloom.kernels.compiler import LANES
from fedbloom.kernels.convolution import Block
from fedbloom.kernels.dense import Linear

# In multiplications, of one pass forward.
_WASTED = 500_000 * LANES  # on empty lanes: as long as PyTorch's calls take by themselves
_SMALL = 20_000_000  # a step that further threads cannot speed up
_NARROW = 12_000  # weights of all convolutions, up to which full vectors are twice as fast


def allow(layers: Sequence[object], examples: int) -> bool:
    blocks = [(layer, layer.kernel) for layer in layers if isinstance(layer, Block)]
    sizes = [
        (block.parameters[0].numel(), math.prod(kernel.places(block.source.padded)))
        for block, kernel in blocks
        if kernel
    ]
    convolutions = sum(weights * places for weights, places in sizes)
    dense = sum(layer.parameters[0].numel() for layer in layers if isinstance(layer, Linear))
    threads, empty = torch.get_num_threads(), -examples % LANES
    if threads > 1 and threads * examples * (convolutions + dense) > 8 * _SMALL:
        return False
    needed = 0.6 if sum(weights for weights, _ in sizes) <= _NARROW else 0.75
    if examples < needed * (examples + empty) and empty * convolutions > _WASTED:
        return False
    # PyTorch's own matrix products catch up at large batches.
    return bool(layers) and (examples <= 64 or examples * dense <= _SMALL or dense < convolutions)
