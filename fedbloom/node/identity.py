"""A site's signature, and those of the sites in its plan."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_SCHEME = ec.ECDSA(hashes.SHA384())


class SiteIdentity:
    def __init__(self, key: Path, peers: Sequence[str]) -> None:
        """`peers` are the public keys of all sites, in the order of their client ids."""
        self._key, self._peers = serialization.load_ssh_private_key(key.read_bytes(), None), peers

    def sign(self, text: bytes) -> bytes:
        assert isinstance(self._key, ec.EllipticCurvePrivateKey)
        return self._key.sign(text, _SCHEME)

    def is_signed(self, party: int, text: bytes, signature: bytes) -> bool:
        with suppress(InvalidSignature, IndexError, ValueError):
            key = serialization.load_ssh_public_key(self._peers[party].encode())
            if isinstance(key, ec.EllipticCurvePublicKey):
                key.verify(signature, text, _SCHEME)
                return True
        return False
