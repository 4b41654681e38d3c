"""MOON, model-contrastive learning (Li et al., CVPR 2021)."""

from typing import TYPE_CHECKING, Any

from fedbloom.algorithms.rule import LocalRule, Step
from fedbloom.core.algorithm import Algorithm, require
from fedbloom.core.wire import Vector

if TYPE_CHECKING:
    from torch import Tensor


class ContrastiveTerm(LocalRule):
    """The loss gains mu softplus((cos(z, z_p) - cos(z, z_g)) / T).

    z, z_g and z_p are the head's input under this model, the global one and the client's last one.
    """

    name = "MOON"
    needs_features = True

    def begin(self) -> None:
        last = self.kept.get("last")  # on a first visit z_p = z_g, and the term is a constant
        self.others = [self.frozen(last), self.frozen(self.snapshot())] if last else []

    def loss_term(self, step: Step) -> "Tensor | None":
        import torch
        from torch.nn.functional import normalize, softplus

        if not self.others:
            return None
        with torch.no_grad():
            z_p, z_g = (normalize(other(step.inputs).features) for other in self.others)
            away = (z_p - z_g) / self.config["temperature"]
        term: Tensor = softplus((normalize(step.features) * away).sum(1)).mean()
        return term * float(self.config["mu"])

    def reply(self, update: Vector) -> dict[str, Vector]:
        self.kept["last"] = self.snapshot()
        return {"update": update}


class Moon(Algorithm):
    """The server only averages."""

    rule = "MOON"
    mu: float = 1.0
    temperature: float = 0.5

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        require(self, "mu", "0 or more")
        require(self, "temperature", "above 0")

    def instructions(self) -> dict[str, float]:
        return {"mu": self.mu, "temperature": self.temperature}
