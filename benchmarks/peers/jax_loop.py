"""FedAvg on a stack of dense layers as one jitted round in JAX, for clients of equal size.

python jax_loop.py scan|vmap    # how the cohort's clients follow each other
"""

import sys

import common
import jax
import jax.numpy as jnp
import numpy as np

S = common.SETTINGS
(images, labels), test = ([t.numpy() for t in common.tensors(train)] for train in (True, False))
images, labels = jnp.asarray(images.reshape(len(images), -1)), jnp.asarray(labels)
members, rng = np.array(common.members()), np.random.default_rng(0)


def scores(model, x):
    for weight, bias in model[:-1]:
        x = jax.nn.relu(x @ weight + bias)
    return x @ model[-1][0] + model[-1][1]


def loss(model, x, y):
    return -jnp.take_along_axis(jax.nn.log_softmax(scores(model, x)), y[:, None], 1).mean()


@jax.jit
def one_round(model, images, labels, cohort):
    def step(local, rows):
        gradient = jax.grad(loss)(local, images[rows], labels[rows])
        return jax.tree.map(lambda y, g: y - S["learning-rate"] * g, local, gradient), None

    def client(batches):
        return jax.lax.scan(step, model, batches)[0]

    def add(total, batches):
        return jax.tree.map(jnp.add, total, client(batches)), None

    if sys.argv[1] == "vmap":
        return jax.tree.map(lambda each: each.mean(0), jax.vmap(client)(cohort))
    total, _ = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, model), cohort)
    return jax.tree.map(lambda values: values / len(cohort), total)


def accuracy():
    return float((scores(model, test[0].reshape(len(test[0]), -1)).argmax(1) == test[1]).mean())


arrays = [jnp.asarray(p.detach().numpy().T) for p in common.initial_model().parameters()]
model, clock = list(zip(arrays[::2], arrays[1::2], strict=True)), common.Clock()
for _ in range(common.ROUNDS):
    rows = rng.permuted(rng.choice(members, common.COHORT, replace=False), axis=1)
    cohort = rows.reshape(common.COHORT, -1, S["batch-size"])
    model = jax.block_until_ready(one_round(model, images, labels, cohort))
    clock.round_done(accuracy)
