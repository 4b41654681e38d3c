from flwr.app import Context
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.serverapp import ServerApp

from wine_app.task import make_model, set_weights, test


def evaluate(server_round, arrays, config):
    model = make_model()
    set_weights(model, arrays)
    loss, accuracy = test(model)
    print(f"round {server_round}: accuracy {accuracy:.3f}")
    return loss, {"accuracy": accuracy}


def server_fn(context: Context):
    strategy = FedAvg(fraction_evaluate=0.0, evaluate_fn=evaluate)
    config = ServerConfig(num_rounds=context.run_config["num-server-rounds"])
    return ServerAppComponents(strategy=strategy, config=config)


app = ServerApp(server_fn=server_fn)
