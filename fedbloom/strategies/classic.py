"""The same server halves for Flower's classic API: `server_fn` and `NumPyClient`."""

import inspect
from dataclasses import replace
from typing import Any, ClassVar

from flwr.common import FitIns, FitRes, Parameters, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg as FlowerFedAvg

from fedbloom import strategies
from fedbloom.core import wire
from fedbloom.core.algorithm import HOOKS
from fedbloom.core.replies import Reply
from fedbloom.core.wire import Config
from fedbloom.errors import QuorumError, SettingsError
from fedbloom.strategies.contract import sound_evaluations
from fedbloom.strategies.messages import refuse_flowers_ways

__all__ = ["FedAdagrad", "FedAdam", "FedAvg", "FedDyn", "FedNova", "FedProx", "FedYogi", "Scaffold"]


class FedAvg(FlowerFedAvg):
    """Takes the arguments of Flower's classic `FedAvg`, and those that fedbloom's adds.

    To run your own algorithm in this API, subclass it and set `algorithm`.
    """

    algorithm: ClassVar[type[strategies.FedAvg]] = strategies.FedAvg

    def __init__(self, **kwargs: Any) -> None:
        flowers = inspect.signature(FlowerFedAvg).parameters
        super().__init__(**{k: v for k, v in kwargs.items() if k in flowers})
        self.server = self.algorithm(**{k: v for k, v in kwargs.items() if k not in flowers})
        refuse_flowers_ways(self.algorithm, vars(self.server), {})
        if hooks := [name for name in HOOKS if hasattr(self, name)]:
            raise SettingsError(
                f"{hooks[0]} would never be called here. Put it in a subclass of "
                "fedbloom.strategies.FedAvg, and set this class's `algorithm` to that."
            )

    def __repr__(self) -> str:
        return f"{type(self).__name__}(accept_failures={self.accept_failures})"

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        self.server.contract(anew=True)
        return super().initialize_parameters(client_manager)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        needed, timeout = self.min_available_clients, self.server.node_timeout
        few = client_manager.num_available() < needed  # unlike `wait_for`, this looks for nodes
        if few and not client_manager.wait_for(needed, int(timeout)):
            raise QuorumError(
                f"After {timeout:g} s only {client_manager.num_available()} of the {needed} "
                f"clients needed are connected: {sorted(client_manager.all())}."
            )
        sampled = super().configure_fit(server_round, parameters, client_manager)
        model = {str(i): array for i, array in enumerate(parameters_to_ndarrays(parameters))}
        cohort = [_id(proxy) for proxy, _ in sampled]
        connected = [*map(_id, list(client_manager.all().values()))]
        configs = self.server.contract().instruct(server_round, model, cohort, connected)
        for config in configs.values():  # this API has its own spelling
            config |= {"proximal_mu": config["proximal-mu"]} if "proximal-mu" in config else {}
        return [(p, replace(ins, config=ins.config | configs[_id(p)])) for p, ins in sampled]

    def aggregate_fit(
        self, server_round: int, results: list[tuple[ClientProxy, FitRes]], failures: list[Any]
    ) -> tuple[Parameters | None, Config]:
        contract, by_client = self.server.contract(), {_id(p): result for p, result in results}
        federation, replies = contract.federation, [_read(p, result) for p, result in results]
        # Flower does not say who raised, so each silent client is given one of the errors.
        silent = sorted(set(contract.opened().cohort) - by_client.keys())
        errors = (f[1].status.message if isinstance(f, tuple) else str(f) for f in failures)
        causes = dict(zip(silent, errors, strict=False))
        if not self.accept_failures:
            federation.quorum.share = 1.0
        model, accepted = contract.settle(replies, causes)
        if not results and not federation.layout.roles and federation.quorum.failure:
            raise federation.quorum.failure  # nobody has ever replied, and the run may be short
        if model is None:
            return None, {}
        told = [(by_client[c].num_examples, _for_user(by_client[c].metrics)) for c in accepted]
        metrics = self.fit_metrics_aggregation_fn(told) if self.fit_metrics_aggregation_fn else {}
        return ndarrays_to_parameters(list(model.values())), metrics

    def aggregate_evaluate(
        self, server_round: int, results: list[tuple[ClientProxy, Any]], failures: list[Any]
    ) -> tuple[float | None, Config]:
        read = [Reply({_id(proxy): r.num_examples}, {"loss": r.loss}) for proxy, r in results]
        sound = [results[position] for position in sound_evaluations(read)]
        return super().aggregate_evaluate(server_round, sound, failures)


class FedProx(FedAvg):
    """FedProx. Set `clients_apply_mu` if your clients read `proximal_mu` and apply it."""

    algorithm = strategies.FedProx


class Scaffold(FedAvg):
    """SCAFFOLD."""

    algorithm = strategies.Scaffold


class FedNova(FedAvg):
    """FedNova."""

    algorithm = strategies.FedNova


class FedAdam(FedAvg):
    """FedAdam."""

    algorithm = strategies.FedAdam


class FedYogi(FedAvg):
    """FedYogi."""

    algorithm = strategies.FedYogi


class FedAdagrad(FedAvg):
    """FedAdagrad."""

    algorithm = strategies.FedAdagrad


class FedDyn(FedAvg):
    """FedDyn."""

    algorithm = strategies.FedDyn


def _id(proxy: ClientProxy) -> int:
    return int(proxy.cid) if proxy.cid.isdecimal() else int.from_bytes(proxy.cid.encode())


def _read(proxy: ClientProxy, result: FitRes) -> Reply:
    arrays = {str(i): tensor for i, tensor in enumerate(result.parameters.tensors)}
    notes = {k: v for k, v in result.metrics.items() if k.startswith(wire.PREFIX)}
    return Reply({_id(proxy): result.num_examples}, arrays, notes=notes)


def _for_user(metrics: Config) -> Config:
    return {k: v for k, v in metrics.items() if not k.startswith(wire.PREFIX)}
