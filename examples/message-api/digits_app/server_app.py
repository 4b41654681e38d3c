from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from digits_app.task import accuracy, make_model

app = ServerApp()


def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord:
    model = make_model()
    model.load_state_dict(arrays.to_torch_state_dict())
    score = accuracy(model)
    print(f"round {server_round}: accuracy {score:.3f}")
    return MetricRecord({"accuracy": score})


@app.main()
def main(grid: Grid, context: Context) -> None:
    strategy = FedAvg(fraction_evaluate=0.0)
    initial = ArrayRecord(make_model().state_dict())
    strategy.start(grid, initial, context.run_config["num-server-rounds"], evaluate_fn=evaluate)
