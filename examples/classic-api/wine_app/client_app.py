import torch
from flwr.app import Context
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp

from wine_app.task import get_weights, make_loader, make_model, set_weights, train


class WineClient(NumPyClient):
    def __init__(self, context: Context):
        self.context = context
        self.model, self.loader = make_model(), make_loader(context.node_config)

    def get_parameters(self, config):
        return get_weights(self.model)

    def fit(self, parameters, config):
        set_weights(self.model, parameters)
        optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        train(self.model, optimizer, self.loader)
        return get_weights(self.model), len(self.loader.dataset), {}


def client_fn(context: Context):
    return WineClient(context).to_client()


app = ClientApp(client_fn)
