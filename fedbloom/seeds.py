"""Every random choice derives from the seed, its purpose, and the round and client it is for."""

import hashlib
import random

import numpy as np
import torch


def _derive(*key: int | str) -> int:
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:8])


def generator(seed: int, purpose: str, *ids: int) -> np.random.Generator:
    return np.random.default_rng(_derive(seed, purpose, *map(int, ids)))


def seed_globals(seed: int, purpose: str, *ids: int) -> None:
    """Seed the generators that users' models and Datasets draw from."""
    value = _derive(seed, purpose, *map(int, ids))
    torch.default_generator.manual_seed(value)
    np.random.seed(value % 2**32)  # noqa: NPY002
    random.seed(value)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(value)
