"""The server's side of docs/wire.md: feeds the round from a user's app, in either API."""

import copy
import zlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from logging import INFO, WARNING

import numpy as np
from flwr.common import log

from fedbloom.core import wire
from fedbloom.core.algorithm import Algorithm, overrides
from fedbloom.core.layout import Layout
from fedbloom.core.quorum import Quorum
from fedbloom.core.reducers import reducer_for
from fedbloom.core.replies import LOST_STATE, BadReplyError, Reply, check
from fedbloom.core.round import Federation, Round
from fedbloom.core.wire import Config, Model, Vector
from fedbloom.errors import ProtocolError, SettingsError

_warn = partial(log, WARNING, "%s")


class Contract:
    """One run. Its replies hold encoded arrays, and no notes if they are a plain client's model."""

    def __init__(
        self, algorithm: Algorithm, buffers: Collection[str | int] | None, plain_clients: bool
    ) -> None:
        if algorithm.personal != "none" or algorithm.twin or algorithm.pooled:
            raise SettingsError(
                "In your own app, personal is an argument of TorchClient and local_training. "
                "Twins and pooling are only for fedbloom's own runs."
            )
        self.algorithm, self.buffers, self.plain_clients = algorithm, buffers, plain_clients
        self.federation = Federation(algorithm, Quorum(algorithm.quorum or 0), _warn, Layout({}))
        self.first_state = copy.deepcopy(algorithm.state)
        self._away: list[int] = []
        self.round: Round | None = None

    def instruct(
        self, number: int, model: Model, cohort: list[int], connected: Collection[int]
    ) -> dict[int, Config]:
        """Begin a round: the config for each client of the cohort."""
        for name, array in model.items():
            if array.dtype.kind not in "fiub":
                raise ProtocolError(f"The array {name!r} holds {array.dtype}, not real numbers.")
        ledger = self.federation.ledger
        ledger.size = len(ledger.weights.keys() | connected)
        self._away = [*ledger.weights.keys() - connected] * 2  # a surer sign than a failed reply
        round_ = Round(self.federation, number, model, cohort, reducer_for(self.algorithm))
        self.round, config = round_, round_.config
        if self.algorithm.rule == "fedavg" and self._only_averages():  # as Flower's FedAvg sends
            own = (wire.RULE, wire.WEIGHTING, wire.STATE_TO)
            return {c: {k: v for k, v in config.items() if k not in own} for c in cohort}
        return {c: {**config, wire.STATE_FROM: round_.state_from(c)} for c in cohort}

    def opened(self) -> Round:
        if self.round is None:
            raise ProtocolError("Configure the round first: replies are checked against its model.")
        return self.round

    def settle(
        self, replies: Sequence[Reply], failures: Mapping[int, str]
    ) -> tuple[dict[str, Vector] | None, Collection[int]]:
        """End the round: the next model, if the round counts, and the accepted clients.

        The outcome does not depend on the replies' order or on node ids.
        """
        round_ = self.opened()
        round_.total.failures |= failures
        round_.layout = self._commonest_layout(replies, round_.model)
        for reply in sorted(replies, key=_by_content):
            if reply.counts.keys() <= round_.total.counts.keys():
                continue  # a duplicate
            try:
                round_.add(self._decoded(reply, round_), reply.counts)
            except BadReplyError as reason:
                round_.leave_out(reply.counts, str(reason))
        for client, cause in round_.total.failures.items():
            _warn(f"Client {client} is left out of this round: {cause}")
        log(INFO, "Accepted %s of %s replies", len(round_.total.counts), len(round_.cohort))
        return round_.close(self._away), round_.total.counts

    def _commonest_layout(self, replies: Sequence[Reply], model: Model) -> Layout:
        floats = [array.dtype.kind == "f" for array in model.values()]
        votes = Counter(
            flags
            for flags in (reply.notes.get(wire.TRAINABLE) for reply in replies)
            if isinstance(flags, str) and len(flags) == len(floats)
            if all(f in "0p" or (f == "1" and ok) for f, ok in zip(flags, floats, strict=True))
        )
        if votes:
            flags = max(sorted(votes), key=lambda f: (votes[f], f == self.federation.layout.flags))
            return Layout.from_flags(model, flags)
        names: dict[str | int, str] = {**dict(enumerate(model)), **{name: name for name in model}}
        if unknown := [buffer for buffer in self.buffers or () if buffer not in names]:
            raise SettingsError(f"buffers names {unknown[0]!r}, which the model has not.")
        buffers = {names[buffer] for buffer in self.buffers or ()}
        shared = (ok and name not in buffers for name, ok in zip(model, floats, strict=True))
        return Layout.from_flags(model, "".join("01"[flag] for flag in shared))

    def _decoded(self, reply: Reply, round_: Round) -> Reply:
        notes, arrays = reply.notes, {n: _decode(n, data) for n, data in reply.parts.items()}
        if not notes:
            # Whether the update is finite is for the round to say: a buffer may hold infinities.
            shapes = {name: array.shape for name, array in round_.model.items()}
            check(Reply(reply.counts, arrays), reply.counts, shapes, undefined=shapes)
            self._check_plain_client()
            trained = {name: arrays[name] for name in round_.model}
            return Reply(reply.counts, round_.layout.changes(round_.model, trained))
        if notes.get(wire.STATE_TO) != round_.version:
            raise BadReplyError("it answers another round")
        if notes.get(wire.RULE) != self.algorithm.rule:
            raise BadReplyError(f"it ran {notes.get(wire.RULE)}, not {self.algorithm.rule}")
        if notes.get(wire.STATE_LOST):
            raise BadReplyError(LOST_STATE)
        if notes.get(wire.TRAINABLE) != round_.layout.flags:
            raise BadReplyError("its trainable arrays are not those of the model and other clients")
        names = str(notes.get(wire.PARTS)).split(",")
        if len(names) != len(arrays):
            raise BadReplyError(f"it holds {len(arrays)} arrays for the parts {names}")
        return Reply(reply.counts, dict(zip(names, arrays.values(), strict=True)))

    def _only_averages(self) -> bool:
        a = self.algorithm
        own_step = overrides(a, "server_step") or overrides(a, "combine_updates")
        own_step |= a.server_optimizer != "sgd"
        return not (own_step or a.server_momentum) and a.server_learning_rate == 1

    def _check_plain_client(self) -> None:
        if (rule := self.algorithm.rule) != "fedavg" and not self.plain_clients:
            own = " If it applies mu itself, pass clients_apply_mu=True." * (rule == "fedprox")
            raise ProtocolError(
                f"A client sent a plain model, so it did not do its half of {rule}. Wrap its "
                "training loop in `with fedbloom.clients.local_training(...) as training:` and "
                f"return `training.reply(...)`, or use fedbloom.clients.TorchClient.{own} "
                "If you have, end the flower-superlink of an earlier `flwr run`: it may be running "
                "another copy of your app."
            )
        if self.buffers is None and not self._only_averages():
            raise ProtocolError(
                "A plain client does not say which arrays are buffers, such as BatchNorm's "
                "variances, which this server step could turn negative. Pass their names or "
                "positions as buffers=[...], or buffers=[] if the model has none."
            )


def sound_evaluations(replies: Sequence[Reply]) -> list[int]:
    """The positions of those with a count, a finite loss, and the commonest form of metrics."""
    for reply in replies:
        reply.parts = {name: np.asarray(value) for name, value in reply.parts.items()}
    forms = Counter(frozenset((n, a.shape) for n, a in reply.parts.items()) for reply in replies)
    shapes, sound = dict(max(forms, key=forms.__getitem__, default=())), []
    for position, reply in enumerate(replies):
        try:
            check(reply, reply.counts, shapes, undefined=[n for n in shapes if "loss" not in n])
            sound.append(position)
        except BadReplyError as reason:
            _warn(f"Client {next(iter(reply.counts))} is left out of this evaluation: {reason}")
    return sound


def _by_content(reply: Reply) -> tuple[str, list[int]]:
    return repr(*reply.counts.values()), [zlib.crc32(a) for _, a in sorted(reply.parts.items())]


def _decode(name: str, data: bytes) -> Vector:
    try:
        return wire.decode(data)
    except Exception as error:  # a damaged header fails in many ways
        raise BadReplyError(f"its array {name!r} cannot be read ({error})") from error
