"""FedAvg, from which every other server half inherits."""

from collections.abc import Collection, Mapping, Sequence
from logging import INFO, WARNING
from typing import Any

from flwr.common import log

from fedbloom.core import wire
from fedbloom.core.wire import Config, Vector
from fedbloom.errors import ProtocolError, SettingsError
from fedbloom.strategies.algorithm import Algorithm
from fedbloom.strategies.layout import Layout
from fedbloom.strategies.messages import MessageStrategy
from fedbloom.strategies.quorum import Quorum
from fedbloom.strategies.replies import LOST_STATE, Reply, Review


class FedAvg(MessageStrategy, Algorithm):
    """Federated averaging (McMahan et al., AISTATS 2017): x <- x - sum q_i D_i.

    Takes the arguments of Flower's `FedAvg`, and these:

    server_learning_rate, server_momentum
        Applied to the step of the trainable parameters. Buffers get the plain mean.
    weighting
        "examples" or "uniform".
    buffers
        Names or positions of the arrays that are not trainable. Needed only when plain clients
        meet a server step other than the mean: fedbloom's clients say it themselves.
    quorum
        The share of a cohort that must give usable replies for the round to count.
    node_timeout
        Seconds to wait for the minimum number of nodes.
    """

    def __init__(
        self,
        *args: Any,
        server_learning_rate: float = 1.0,
        server_momentum: float = 0.0,
        weighting: str = "examples",
        buffers: Collection[str | int] | None = None,
        quorum: float = 0.0,
        node_timeout: float = 3600.0,
        **kwargs: Any,
    ) -> None:
        if not 0 <= quorum <= 1:
            raise SettingsError(f"quorum is a share from 0 to 1, not {quorum}.")
        self.buffers = buffers
        self.quorum = Quorum(quorum)
        self.serves_plain_clients = self.rule == "fedavg"
        MessageStrategy.__init__(self, node_timeout, *args, **kwargs)
        Algorithm.__init__(self, server_learning_rate, server_momentum, weighting)

    def instruct(
        self, model: Mapping[str, Vector], cohort: Sequence[int], population: int
    ) -> list[Config]:
        for name, array in model.items():
            if array.dtype.kind not in "fiub":
                raise ProtocolError(f"The array {name!r} holds {array.dtype}, not real numbers.")
        self._model, self.cohort = model, cohort
        config = self.open_round(population, list(model.values()))
        if self.rule == "fedavg" and self._only_averages():  # any client gets what Flower sends
            own = (wire.RULE, wire.WEIGHTING, wire.STATE_TO)
            return [{k: v for k, v in config.items() if k not in own} for _ in cohort]
        return [{**config, wire.STATE_FROM: self.ledger.versions.get(c, 0)} for c in cohort]

    def settle(
        self, replies: Sequence[Reply], failures: Mapping[int, str]
    ) -> tuple[dict[str, Vector] | None, Collection[int]]:
        verdict = Review(self, self._model, self._plain_layout())(replies)
        accepted = verdict.total.weights
        silent = set(self.cohort) - {reply.client for reply in replies}
        causes = dict.fromkeys(silent, "it did not reply") | dict(failures) | verdict.dropped
        causes = {client: cause for client, cause in causes.items() if client not in accepted}
        for client, cause in causes.items():
            log(WARNING, "Client %s is left out of this round: %s", client, cause)
        log(INFO, "Accepted %s of %s replies", len(accepted), len(self.cohort))

        model = None
        if self.quorum.reached(len(accepted), len(self.cohort), causes):
            assert verdict.layout is not None
            arrays = self.advance(list(self._model.values()), verdict.layout, verdict.total)
            model = dict(zip(self._model, arrays, strict=True))
        if LOST_STATE in causes.values():
            log(WARNING, "A client has lost its state: all clients' states are reset.")
            self.reset_clients()
        return model, accepted

    def _only_averages(self) -> bool:
        own_step = type(self).server_step is not Algorithm.server_step
        return not (own_step or self.server_momentum) and self.server_learning_rate == 1

    def _plain_layout(self) -> Layout | ProtocolError:
        if not self.serves_plain_clients:
            own = " If it applies mu itself, pass clients_apply_mu=True." * (self.rule == "fedprox")
            return ProtocolError(
                f"A client sent a plain model, so it did not do its half of {self.rule}. Wrap its "
                "training loop in `with fedbloom.clients.local_training(...) as training:` and "
                f"return `training.reply(...)`, or use fedbloom.clients.TorchClient.{own}"
            )
        if self.buffers is None and not self._only_averages():
            return ProtocolError(
                "A plain client does not say which arrays are buffers, such as BatchNorm's "
                "variances, which this server step could turn negative. Pass their names or "
                "positions as buffers=[...], or buffers=[] if the model has none."
            )
        names = list(self._model)
        known: dict[str | int, str] = {**dict(enumerate(names)), **{name: name for name in names}}
        if unknown := [buffer for buffer in self.buffers or () if buffer not in known]:
            raise SettingsError(f"buffers names {unknown[0]!r}, which the model has not.")
        buffers = {known[buffer] for buffer in self.buffers or ()}
        flags = (a.dtype.kind == "f" and n not in buffers for n, a in self._model.items())
        return Layout("".join("01"[flag] for flag in flags))
