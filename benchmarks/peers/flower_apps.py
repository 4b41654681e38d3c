"""Flower's own FedAvg with the usual DataLoader client, a node a client."""

import common
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

client = ClientApp()
server = ServerApp()


def loaded(arrays):
    model = common.initial_model()
    model.load_state_dict(arrays.to_torch_state_dict())
    return model


@client.train()
def train(message, context):
    model = loaded(message.content["arrays"])
    metrics = MetricRecord(
        {"num-examples": common.train(model, context.node_config["partition-id"])}
    )
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@server.main()
def main(grid, context):
    clock = common.Clock()

    def evaluate(server_round, arrays):
        if server_round:
            clock.round_done(lambda: common.accuracy(loaded(arrays)))

    strategy = FedAvg(
        fraction_train=common.SETTINGS["fraction-train"],
        fraction_evaluate=0.0,
        min_train_nodes=common.COHORT,
        min_available_nodes=common.CLIENTS,
    )
    initial = ArrayRecord(common.initial_model().state_dict())
    strategy.start(grid, initial, common.ROUNDS, evaluate_fn=evaluate)
