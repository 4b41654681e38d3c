"""The scores in a run's history: their columns, which is better, and how they are shown.

A score has a side: "train", "test", "client" (held out there), "worst-client" or "validation".
"""

from collections.abc import Sequence

from fedbloom.runs.folder import COLUMNS, Row

_TAKEN = {*COLUMNS, "failed", "bytes", "epsilon", "loss"} - {"accuracy", "macro-f1"}
_SHARES = ("accuracy", "macro-f1", "precision", "recall", "f1")
LEADS = ("accuracy", "rmse", "loss")  # runs are judged by the first of these that they have


def column_of(side: str, metric: str) -> str:
    return metric if side == "test" and metric not in _TAKEN else f"{side}-{metric}"


def metrics_in(row: Row, side: str) -> list[str]:
    """Those that it has of this side, a task's own too."""
    others = ("client-", "validation-", "worst-client-", "median-client-")
    names = (column.removeprefix(f"{side}-") for column in row if row[column] is not None)
    found = [name for name in names if row.get(column_of(side, name)) is not None]
    return [name for name in dict.fromkeys(found) if not name.startswith(others)]


def own_metrics(row: Row, side: str) -> list[str]:
    """A task's, unless they have the name of one of ours that every classifier has."""
    ours = ("loss", "accuracy", "macro-f1", "auroc")
    return [name for name in metrics_in(row, side) if name not in ours]


def sign(metric: str) -> int:
    """1 if more of it is better."""
    return -1 if metric in ("loss", "rmse", "mae") else 1


def series(history: Sequence[Row], column: str) -> dict[int, float]:
    """By round."""
    return {row["round"]: row[column] for row in history if row.get(column) is not None}


def best_round(history: Sequence[Row], validating: bool) -> tuple[int, int]:
    """The round with the best evaluation, and how many evaluations have followed it."""
    for metric in ("accuracy", "loss"):
        for side in ["validation"] if validating else ["test", "client"]:
            if found := series(history, column_of(side, metric)):
                signed = [sign(metric) * value for value in found.values()]
                best = signed.index(max(signed))
                return [*found][best], len(found) - 1 - best
    return 0, 0


def shown(metric: str, value: float | None, spread: float | None = None) -> str:
    if value is None:
        return ""
    numbers = (_number(metric, x) for x in (value, spread) if x is not None)
    return " ± ".join(numbers) + "%" * (metric in _SHARES)


def shown_change(metric: str, value: float) -> str:
    """That of a share is in points."""
    text = _number(metric, abs(value), 3)
    return text if not text.strip("0.") else f"{'-' if value < 0 else '+'}{text}"


def _number(metric: str, value: float, digits: int = 4) -> str:
    if metric in _SHARES:
        return f"{100 * value:.1f}"
    if metric in ("auroc", "r2"):
        return f"{value:.3f}"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.{digits}g}"
