"""Each method's time for a round, as a multiple of FedAvg's. See docs/benchmarks.md."""

import argparse
import statistics
import tempfile
from pathlib import Path

from torch import nn

from fedbloom import simulate
from fedbloom.algorithms import ALGORITHMS
from fedbloom.config import read_toml
from fedbloom.core.robust import AGGREGATIONS


def normed(input_shape, num_classes):
    """FedBN needs a normalisation layer, so it is held against FedAvg on this model."""
    body = nn.Linear(input_shape[1] * input_shape[2], 64), nn.LayerNorm(64), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *body, nn.Linear(64, num_classes))


def seconds(workload, **changes):
    """Of the rounds between the first and the last, in which nothing is scored."""
    settings = read_toml(Path(__file__).parent / "workloads" / f"{workload}.toml")
    settings |= {"data-dir": ARGS.data_dir, "fraction-evaluate": 0.1, "evaluate-every": 0}
    with tempfile.TemporaryDirectory() as folder:
        run = simulate(**settings | {"num-server-rounds": 7} | changes, out=folder, progress=False)
    return statistics.median(row["seconds"] for row in run.history[1:-1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", default="~/.cache/fedbloom")
    parser.add_argument("names", nargs="*", default=[*[*ALGORITHMS][1:], *AGGREGATIONS])
    ARGS = parser.parse_args()
    plain = {workload: seconds(workload) for workload in ("silo", "device")}
    print("| Method | silo | device |\n|---|---|---|")
    print("| FedAvg, in seconds | {silo:.3f} | {device:.3f} |".format(**plain))
    for name in ARGS.names:
        chosen = {"algorithm": name} if name in ALGORITHMS else {"aggregation": name, "tolerate": 2}
        own = {"model": normed} if name == "fedbn" else {}
        ratios = (
            seconds(w, **chosen, **own) / (seconds(w, **own) if own else plain[w]) for w in plain
        )
        print(f"| `{name}` | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} |", flush=True)
