from flwr.app import Context
from flwr.server import ServerAppComponents, ServerConfig
from flwr.serverapp import ServerApp

from fedbloom.strategies.classic import FedAvg


def mean_accuracy(results):
    accuracy = sum(n * m["accuracy"] for n, m in results) / sum(n for n, _ in results)
    print(f"accuracy {accuracy:.3f}")
    return {"accuracy": accuracy}


def server_fn(context: Context):
    return ServerAppComponents(
        strategy=FedAvg(evaluate_metrics_aggregation_fn=mean_accuracy),
        config=ServerConfig(num_rounds=context.run_config["num-server-rounds"]),
    )


app = ServerApp(server_fn=server_fn)
