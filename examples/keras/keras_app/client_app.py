"""An ordinary Keras 3 client, which knows nothing of fedbloom."""

import os

from flwr.app import Context
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from sklearn.datasets import load_digits

os.environ.setdefault("KERAS_BACKEND", "torch")  # installed with fedbloom; any backend will do

import keras


class KerasClient(NumPyClient):
    def __init__(self, index: int, nodes: int):
        pixels, labels = load_digits(return_X_y=True)
        images, labels = pixels[index::nodes] / 16, labels[index::nodes]
        self.train, self.test = (images[100:], labels[100:]), (images[:100], labels[:100])
        layers = [keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")]
        self.model = keras.Sequential([keras.Input((64,)), *layers])
        optimizer = keras.optimizers.SGD(0.05, momentum=0.9)
        self.model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])

    def get_parameters(self, config):
        return self.model.get_weights()

    def fit(self, parameters, config):
        self.model.set_weights(parameters)
        self.model.fit(*self.train, verbose=0)
        return self.model.get_weights(), len(self.train[1]), {}

    def evaluate(self, parameters, config):
        self.model.set_weights(parameters)
        loss, accuracy = self.model.evaluate(*self.test, verbose=0)
        return loss, len(self.test[1]), {"accuracy": accuracy}


def client_fn(context: Context):
    node = context.node_config
    return KerasClient(node["partition-id"], node["num-partitions"]).to_client()


app = ClientApp(client_fn)
