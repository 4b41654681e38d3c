"""The same server halves for Flower's classic API: `server_fn` and `NumPyClient`."""

import hashlib
import inspect
from dataclasses import replace
from typing import Any, ClassVar

from flwr.common import FitIns, FitRes, Parameters, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg as FlowerFedAvg

from fedbloom import strategies
from fedbloom.core import wire
from fedbloom.core.wire import Config
from fedbloom.errors import ProtocolError, QuorumError
from fedbloom.strategies.replies import Reply

__all__ = ["FedAvg", "FedNova", "FedProx", "Scaffold"]


class FedAvg(FlowerFedAvg):
    """Takes the arguments of Flower's classic `FedAvg`, and those that fedbloom's adds.

    To run your own algorithm in this API, subclass it and set `algorithm`.
    """

    algorithm: ClassVar[type[strategies.FedAvg]] = strategies.FedAvg

    def __init__(self, **kwargs: Any) -> None:
        flowers = inspect.signature(FlowerFedAvg).parameters
        super().__init__(**{k: v for k, v in kwargs.items() if k in flowers})
        self.server = self.algorithm(**{k: v for k, v in kwargs.items() if k not in flowers})
        self._configured = False

    def __repr__(self) -> str:
        return f"{type(self).__name__}(accept_failures={self.accept_failures})"

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        self.server.restart()
        return super().initialize_parameters(client_manager)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        needed, timeout = self.min_available_clients, self.server.node_timeout
        if client_manager.num_available() < needed and not client_manager.wait_for(
            needed, int(timeout)
        ):
            raise QuorumError(
                f"After {timeout:g} s only {client_manager.num_available()} of the {needed} "
                f"clients needed are connected: {sorted(client_manager.all())}."
            )
        sampled = super().configure_fit(server_round, parameters, client_manager)
        model = {str(i): array for i, array in enumerate(parameters_to_ndarrays(parameters))}
        cohort = [_id(proxy) for proxy, _ in sampled]
        configs = self.server.instruct(model, cohort, client_manager.num_available())
        self._configured = True
        return [
            (proxy, replace(ins, config={**ins.config, **config}))
            for (proxy, ins), config in zip(sampled, configs, strict=True)
        ]

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, Config]:
        if not self._configured:
            raise ProtocolError("Call configure_fit first: replies are checked against its model.")
        replies = [_read(proxy, result) for proxy, result in results]
        # Flower does not say who raised, so each silent client is given one of the errors.
        silent = sorted(set(self.server.cohort) - {reply.client for reply in replies})
        errors = (f[1].status.message if isinstance(f, tuple) else str(f) for f in failures)
        causes = dict(zip(silent, errors, strict=False))
        if not self.accept_failures:
            self.server.quorum.share = 1.0
        model, accepted = self.server.settle(replies, causes)
        if not results and self.server.layout is None and self.server.quorum.failure:
            raise self.server.quorum.failure  # nobody has ever replied, and the run may be short
        if model is None:
            return None, {}
        metrics: Config = {}
        if self.fit_metrics_aggregation_fn:
            by_client = {_id(proxy): result for proxy, result in results}
            metrics = self.fit_metrics_aggregation_fn(
                [(by_client[c].num_examples, _for_user(by_client[c].metrics)) for c in accepted]
            )
        return ndarrays_to_parameters(list(model.values())), metrics


class FedProx(FedAvg):
    """FedProx. Set `clients_apply_mu` if your clients read `proximal_mu` and apply it."""

    algorithm = strategies.FedProx

    def __init__(self, *, proximal_mu: float, **kwargs: Any) -> None:
        super().__init__(proximal_mu=proximal_mu, **kwargs)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        sampled = super().configure_fit(server_round, parameters, client_manager)
        for _, ins in sampled:
            ins.config["proximal_mu"] = ins.config["proximal-mu"]  # this API's spelling
        return sampled


class Scaffold(FedAvg):
    """SCAFFOLD."""

    algorithm = strategies.Scaffold


class FedNova(FedAvg):
    """FedNova."""

    algorithm = strategies.FedNova


def _id(proxy: ClientProxy) -> int:
    cid = proxy.cid
    return (
        int(cid) if cid.isdecimal() else int.from_bytes(hashlib.sha256(cid.encode()).digest()[:8])
    )


def _read(proxy: ClientProxy, result: FitRes) -> Reply:
    arrays = {str(i): tensor for i, tensor in enumerate(result.parameters.tensors)}
    notes = {k: v for k, v in result.metrics.items() if k.startswith(wire.PREFIX)}
    return Reply(_id(proxy), result.num_examples, arrays, notes)


def _for_user(metrics: Config) -> Config:
    return {k: v for k, v in metrics.items() if not k.startswith(wire.PREFIX)}
