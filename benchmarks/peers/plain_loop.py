"""FedAvg as a plain PyTorch loop in one process."""

import random

import common

model, local, clock = common.initial_model(), common.make_model(), common.Clock()
for _ in range(common.ROUNDS):
    total, examples = dict.fromkeys(model.state_dict(), 0), 0
    for client in random.sample(range(common.CLIENTS), common.COHORT):
        local.load_state_dict(model.state_dict())
        count = common.train(local, client)
        total = {name: total[name] + count * value for name, value in local.state_dict().items()}
        examples += count
    model.load_state_dict({name: value / examples for name, value in total.items()})
    clock.round_done(lambda: common.accuracy(model))
