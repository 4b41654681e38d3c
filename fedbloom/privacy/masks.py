"""Secure aggregation (Bonawitz et al., CCS 2017, figure 4): a party's steps, and the unmasking.

Party u sends y_u = x_u + G(b_u) + sum over v of +-G(s_uv), modulo 2^64. The masks of each pair
cancel in the sum. The server then gets, from shares, either b_u of a party whose vector is in the
sum, or the key behind s_uv of one that left, and never both.

Keys are agreed with X25519, and G is ChaCha20. At sites, the keys and the list of survivors are
signed, as in the paper's variant for a server that cheats.
"""

import hashlib
import json
import math
import secrets
from collections.abc import Mapping
from typing import Any, Literal, Protocol, Self, TypeAlias

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from pydantic import BaseModel, ConfigDict, NonNegativeInt

from fedbloom.core.wire import Vector
from fedbloom.errors import RefusalError
from fedbloom.privacy import noise, shamir
from fedbloom.privacy.words import MOST_NODES

Form: TypeAlias = dict[str, tuple[NonNegativeInt, ...]]  # the shape of each part of a vector
_NONCE = bytes(12)  # each key is used once
_BLOCK = 2**17  # words of a mask that are made at a time
_MOST_PADDING = 2**24  # words in a vector besides a party's own


class Identity(Protocol):
    """How parties know each other. A simulation needs none."""

    def sign(self, text: bytes) -> bytes: ...

    def is_signed(self, party: int, text: bytes, signature: bytes) -> bool: ...


class _Hex(BaseModel):
    model_config = ConfigDict(ser_json_bytes="hex", val_json_bytes="hex")

    def plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)

    @classmethod
    def of(cls, plain: Any) -> Self:
        return cls.model_validate_json(json.dumps(plain))


class Keys(_Hex):
    channel: bytes  # public, like the next
    mask: bytes
    signature: bytes = b""


class Step(_Hex):
    """What the server tells a party, or a party the server. Each stage has its own fields."""

    stage: Literal["", "share", "mask", "confirm", "unmask"] = ""  # after a party has sent its keys
    keys: dict[NonNegativeInt, Keys] = {}
    form: Form = {}
    threshold: int = 0
    sealed: dict[int, bytes] = {}  # shares: by whom they are for, or by whom they are from
    survivors: list[int] = []
    signatures: dict[int, bytes] = {}  # on the survivors
    shares: dict[int, bytes] = {}  # by whose secret they are of


class Party(_Hex):
    """One node's part in one sum. It goes through the stages once, and in their order."""

    number: int
    about: bytes  # a digest of the work, which must be the same for all
    least: int = 2  # threshold that it accepts
    noise: float = 0.0  # the deviation that all together are to add to the part "update"
    channel: bytes  # secret, like the next two
    mask: bytes
    seed: bytes
    done: str = "keys"
    roster: Step = Step()
    held: dict[int, bytes] = {}  # its shares of each peer's seed and mask key
    survivors: list[int] = []

    @classmethod
    def new(cls, number: int, about: bytes, least: int, noise: float) -> Self:
        channel, mask, seed = (secrets.token_bytes(32) for _ in range(3))
        return cls(
            number=number,
            about=about,
            least=least,
            noise=noise,
            channel=channel,
            mask=mask,
            seed=seed,
        )

    def advertise(self, parts: Mapping[str, Vector], identity: Identity | None) -> Step:
        keys = Keys(channel=_public(self.channel), mask=_public(self.mask))
        if identity:
            keys.signature = identity.sign(self._text_of(self.number, keys))
        return Step(keys={self.number: keys}, form={name: p.shape for name, p in parts.items()})

    def share(self, told: Step, parts: Mapping[str, Vector], identity: Identity | None) -> Step:
        self._begin("share", after="keys")
        own, count = told.keys.get(self.number), len(told.keys)
        mine = _public(self.channel), _public(self.mask)
        _insist(own is not None and (own.channel, own.mask) == mine, "lacks this node's keys")
        public = {key for keys in told.keys.values() for key in (keys.channel, keys.mask)}
        _insist(len(public) == 2 * count <= 2 * MOST_NODES, "has keys twice, or too many")
        enough = max(self.least, majority(count)) <= told.threshold <= count
        _insist(enough, f"has a threshold of {told.threshold} among {count}")
        fits = all(told.form.get(name) == part.shape for name, part in parts.items())
        spare = size_of(told.form) - sum(part.size for part in parts.values())
        _insist(fits and spare <= _MOST_PADDING, "has a vector of another form")
        for party, keys in told.keys.items():
            text = self._text_of(party, keys)
            signed = identity is None or identity.is_signed(party, text, keys.signature)
            _insist(signed, f"has keys that client {party} has not signed for the same work")
        self.roster = Step(keys=told.keys, form=told.form, threshold=told.threshold)
        seeds, masks = (shamir.split(s, told.threshold, told.keys) for s in (self.seed, self.mask))
        self.held = {self.number: seeds[self.number] + masks[self.number]}
        peers = told.keys.keys() - {self.number}
        sealed = {
            v: self._cipher(self.number, v).encrypt(_NONCE, seeds[v] + masks[v], None)
            for v in peers
        }
        return Step(sealed=sealed)

    def masked(self, told: Step, parts: Mapping[str, Vector]) -> Vector:
        self._begin("mask", after="share")
        peers = told.sealed.keys()
        _insist(peers <= self.roster.keys.keys() - {self.number}, "has shares from a stranger")
        _insist(len(peers) + 1 >= self.roster.threshold, "has too few nodes left")
        try:
            for peer, sealed in told.sealed.items():
                self.held[peer] = self._cipher(peer, self.number).decrypt(_NONCE, sealed, None)
        except InvalidTag:
            raise RefusalError("Secure aggregation has shares that were changed.") from None
        vector = np.zeros(size_of(self.roster.form), np.int64)
        for name, piece in pieces(vector, self.roster.form).items():
            piece += parts.get(name, 0)
            if name == "update" and self.noise:
                deviation = self.noise / math.sqrt(len(self.held))
                piece += np.rint(deviation * noise.gaussian(len(piece))).astype(np.int64)
        _add_mask(vector, self.seed, 1)
        for peer in peers:
            key = _agreed(self.mask, self.roster.keys[peer].mask, b"mask")
            _add_mask(vector, key, 1 if self.number < peer else -1)
        return vector

    def confirm(self, told: Step, identity: Identity | None) -> Step:
        self._begin("confirm", after="mask")
        self.survivors = sorted(set(told.survivors))
        known = self.number in self.survivors and self.held.keys() >= {*self.survivors}
        _insist(known and len(self.survivors) >= self.roster.threshold, "lists the wrong survivors")
        return Step(signatures={self.number: identity.sign(self._outcome)} if identity else {})

    def unmask(self, told: Step, identity: Identity | None) -> Step:
        """Of each peer, its share of one secret. So whatever the server lists, never of both."""
        if identity is None:
            self.confirm(told, None)
        self._begin("unmask", after="confirm")
        if identity:
            signatures = ((v, told.signatures.get(v, b"")) for v in self.survivors)
            agreed = sum(identity.is_signed(v, self._outcome, made) for v, made in signatures)
            _insist(agreed >= self.roster.threshold, "has told the nodes of different survivors")
        cut = shamir.SHARE_BYTES
        return Step(
            shares={v: s[:cut] if v in self.survivors else s[cut:] for v, s in self.held.items()}
        )

    def _begin(self, stage: str, after: str) -> None:
        last, self.done = self.done, stage
        _insist(last == after, f"asks for the stage {stage!r} out of turn")

    def _text_of(self, party: int, keys: Keys) -> bytes:
        return b"fedbloom keys %d " % party + self.about + keys.channel + keys.mask

    @property
    def _session(self) -> bytes:
        """It has this party's new keys in it, so nothing of an earlier sum can be played again."""
        return hashlib.sha256(json.dumps(self.roster.plain(), sort_keys=True).encode()).digest()

    @property
    def _outcome(self) -> bytes:
        return b"fedbloom survivors " + self._session + repr(self.survivors).encode()

    def _cipher(self, sender: int, receiver: int) -> ChaCha20Poly1305:
        peer = self.roster.keys[receiver if sender == self.number else sender]
        use = b"shares %d %d " % (sender, receiver) + self._session
        return ChaCha20Poly1305(_agreed(self.channel, peer.channel, use))


def unmask(total: Vector, roster: Step, survivors: list[int], told: Mapping[int, Step]) -> None:
    """Takes the masks off the sum of the survivors' vectors. `told` are the last replies."""
    holders = list(told)[: roster.threshold]
    for party in told[holders[0]].shares:
        secret = shamir.combine({holder: told[holder].shares[party] for holder in holders})
        if party in survivors:
            _add_mask(total, secret, -1)
            continue
        for peer in survivors:
            key = _agreed(secret, roster.keys[peer].mask, b"mask")
            _add_mask(total, key, 1 if party < peer else -1)


def majority(nodes: int) -> int:
    """The least threshold. With less, the server could unmask a node."""
    return max(2, nodes // 2 + 1)


def size_of(form: Form) -> int:
    return sum(map(math.prod, form.values()))


def pieces(vector: Vector, form: Form) -> dict[str, Vector]:
    """Views of its parts, which stand in the order of their names."""
    names = sorted(form)
    cuts = np.cumsum([math.prod(form[name]) for name in names])[:-1]
    return {
        n: piece.reshape(form[n]) for n, piece in zip(names, np.split(vector, cuts), strict=False)
    }


def _insist(sound: bool, fault: str) -> None:
    if not sound:
        raise RefusalError(f"This node leaves secure aggregation, as the server's message {fault}.")


def _public(secret: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw()


def _agreed(secret: bytes, public: bytes, use: bytes) -> bytes:
    key = X25519PrivateKey.from_private_bytes(secret)
    shared = key.exchange(X25519PublicKey.from_public_bytes(public))
    return HKDF(SHA256(), 32, None, b"fedbloom " + use).derive(shared)


def _add_mask(vector: Vector, key: bytes, sign: int) -> None:
    stream, zeros = Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor(), bytes(8 * _BLOCK)
    for start in range(0, len(vector), _BLOCK):
        block = vector[start : start + _BLOCK]
        block += sign * np.frombuffer(stream.update(zeros[: 8 * len(block)]), "<i8")  # it wraps
