"""FedNTD, not-true distillation (Lee et al., NeurIPS 2022): an algorithm with a client half.

From this folder: fedbloom run --algorithm fedntd:FedNTD --algorithm-options "beta = 0.5"
"""

from torch.nn import functional

from fedbloom.clients import LocalRule, Step
from fedbloom.strategies import FedAvg


class NotTrueDistillation(LocalRule):
    """Keeps what the global model thinks of the wrong classes."""

    name = "fedntd"
    stateless = True

    def begin(self):
        self.teacher = self.frozen(self.snapshot())

    def loss_term(self, step: Step):
        wrong = functional.one_hot(step.targets, step.output.shape[1]) == 0
        outputs = step.output, self.teacher(step.inputs).output
        ours, theirs = (each[wrong].view(len(wrong), -1).log_softmax(1) for each in outputs)
        return self.config["beta"] * (theirs.exp() * (theirs - ours)).sum(1).mean()


class FedNTD(FedAvg):
    rule = "fedntd"
    beta = 1.0

    def instructions(self):
        return {"beta": self.beta}
