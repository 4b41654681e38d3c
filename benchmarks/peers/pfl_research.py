"""FedAvg in pfl-research, with the data in memory. It runs alone or under torchrun."""

from functools import partial

import common
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from torch import nn

S = common.SETTINGS

images, labels = common.tensors(True)
test_set = Dataset(common.tensors(False))
members = [torch.tensor(rows) for rows in common.members()]


def user_dataset(user):
    rows = members[user][torch.randperm(len(members[user]))]
    return Dataset((images[rows], labels[rows]))


@torch.no_grad()
def metrics(x, y):
    return {"accuracy": Weighted((net(x).argmax(1) == y).sum().item(), len(y))}


class Timing(TrainingProcessCallback):
    clock = common.Clock()

    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        self.clock.round_done(partial(self.accuracy, model))
        return False, Metrics()

    def accuracy(self, model):
        """Shared among the workers, as pfl's central evaluation is."""
        part = test_set.get_worker_partition()
        ((_, found),) = model.evaluate(part, eval_params=NNEvalHyperParams(local_batch_size=256))
        sums = torch.tensor([found.weighted_value, found.weight], dtype=torch.float64)
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(sums)
        return (sums[0] / sums[1]).item()


net = common.initial_model()
net.loss = lambda x, y: nn.functional.cross_entropy(net(x), y)
net.metrics = metrics
sampler = get_user_sampler("minimize_reuse", list(range(common.CLIENTS)))
users = FederatedDataset(user_dataset, sampler, dict(enumerate(map(len, members))))
FederatedAveraging().run(
    algorithm_params=NNAlgorithmParams(
        central_num_iterations=common.ROUNDS,
        evaluation_frequency=10**6,  # on the users: only in the first round, which is not counted
        train_cohort_size=common.COHORT,
        val_cohort_size=0,
    ),
    backend=SimulatedBackend(users, None, [WeightByDatapoints()]),
    model=PyTorchModel(
        net, partial(torch.optim.SGD, momentum=S["momentum"]), torch.optim.SGD(net.parameters(), 1)
    ),
    model_train_params=NNTrainHyperParams(
        local_num_epochs=1, local_learning_rate=S["learning-rate"], local_batch_size=S["batch-size"]
    ),
    model_eval_params=NNEvalHyperParams(local_batch_size=256),
    callbacks=[Timing()],
    send_metrics_to_platform=False,
)
