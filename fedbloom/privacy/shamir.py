"""Shamir's secret sharing: any `threshold` shares give the secret, and fewer tell nothing of it."""

import secrets
from collections.abc import Iterable, Mapping
from functools import reduce

PRIME = 2**521 - 1
SHARE_BYTES, SECRET_BYTES = 66, 32


def split(secret: bytes, threshold: int, holders: Iterable[int]) -> dict[int, bytes]:
    """Holder i gets f(i + 1), where f is a random polynomial and f(0) is the secret."""
    terms = [*(secrets.randbelow(PRIME) for _ in range(threshold - 1)), int.from_bytes(secret)]

    def at(x: int) -> int:
        return reduce(lambda value, term: (value * x + term) % PRIME, terms)

    return {holder: at(holder + 1).to_bytes(SHARE_BYTES) for holder in holders}


def combine(shares: Mapping[int, bytes]) -> bytes:
    """By Lagrange's formula. Raises OverflowError if they are not shares of one secret."""
    total = 0
    for holder, share in shares.items():
        above = below = 1
        for other in shares.keys() - {holder}:
            above, below = above * (other + 1), below * (other - holder)
        total += int.from_bytes(share) * above * pow(below, -1, PRIME)
    return (total % PRIME).to_bytes(SECRET_BYTES)
