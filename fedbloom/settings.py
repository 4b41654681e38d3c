"""Every setting, declared once. The command line and docs/settings.md are derived from this."""

import codecs
import math
import os
import tomllib
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo

from fedbloom.algorithms import ALGORITHMS
from fedbloom.errors import SettingsError, nearest

DOWNLOADED = ("mnist", "fashion-mnist", "cifar10", "cifar100")
DATASETS = ("digits", *DOWNLOADED, "synthetic")
PARTITIONS = ("auto", "iid", "dirichlet", "labels", "quantity", "natural")
# The names of what `core` has. Importing that would load NumPy for --help.
OPTIMIZERS = ("sgd", "adam", "yogi", "adagrad")
AGGREGATIONS = ("median", "trimmed-mean", "krum", "geometric-median")
ATTACKS = ("sign-flip", "alie", "ipm", "label-flip")
VALIDATION = 0.2  # the usual share
HUB = "hf:"
SITES = "sites"  # the `dataset` of a deployment
NOT_AT_SITES = (
    *("dataset", "partition", "alpha", "labels-per-client", "client-column", "resume"),
    *("attack", "attackers", "attack-strength"),
)
CODE = ("task", "algorithm", "model", "partition")  # `module:attr`, or in Python an object
_NAMES: dict[str, Collection[str]] = {
    "algorithm": ALGORITHMS,
    "server_optimizer": ("auto", *OPTIMIZERS),
    "aggregation": ("auto", "mean", *AGGREGATIONS),
    "attack": ("none", *ATTACKS),
    "partition": PARTITIONS,
    "weighting": ("auto", "examples", "uniform"),
    "feature_scaling": ("auto", "standard", "log", "none"),
    "decimal": ("", ".", ","),
    "dp_level": ("client", "example"),
    "label_kind": ("auto", "class", "number"),
}
_COLUMN_KINDS = ("number", "category", "date", "day-first", "month-first")
READING = (  # of a table
    *("path-column", "label-column", "group-column", "ignore-columns", "column-kinds"),
    *("missing-values", "encoding", "decimal"),
)
FOR_NEW_DATA = (
    "path-column",
    "column-kinds",
    "missing-values",
    "encoding",
    "decimal",
)  # which `predict` takes
_FOR_FILES = ("test-data", "test-fraction", "client-column", "label-kind", "classes", *READING)
_FOR_MODELS = ("model", "weights", "freeze")
_FOR_BUILT_IN = ("dataset", "partition", "feature-noise", "image-size", "augment", *_FOR_MODELS)


def _table(value: Any) -> Any:
    """Flower's run config has no tables, so one may be written as text: 'a = 1, b = "x"'."""
    try:
        return tomllib.loads(f"t = {{{value}}}")["t"] if isinstance(value, str) else value
    except tomllib.TOMLDecodeError:
        raise ValueError("Write it like 'beta1 = 0.9, tau = 0.001'.") from None


def _names(value: Any) -> Any:
    """Nor has it lists: 'a, b'."""
    items = value.split(",") if isinstance(value, str) else value
    if isinstance(items, list | tuple):
        items = [name for item in items if (name := str(item).strip())]
        if len(set(items)) < len(items):
            raise ValueError("It names something twice.")
    return items


def _joined(value: Any) -> Any:
    return (", ".join(names) or "none") if isinstance(names := _names(value), list) else str(value)


def number_range(kind: object) -> tuple[float, float] | None:
    """The ends of a column-kind such as "0 to 100"."""
    with suppress(ValueError):
        low, high = map(float, str(kind).split(" to "))
        return (low, high) if -math.inf < low < high < math.inf else None
    return None


def _column_kinds(value: Any) -> Any:
    try:
        kinds = _table(value)
    except ValueError:
        raise ValueError(
            """Write it like "zip = 'category', 'blood group' = ['A', 'B']"."""
        ) from None
    for kind in kinds.values() if isinstance(kinds, dict) else ():
        if not (isinstance(kind, list) or kind in _COLUMN_KINDS or number_range(kind)):
            known = ", ".join(_COLUMN_KINDS)
            raise ValueError(
                f"A kind is one of {known}, a range as '0 to 9', or a list of categories."
            )
    return kinds


Auto = Literal["auto"]
Share = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Names = Annotated[list[str], BeforeValidator(_names)]
Joined = Annotated[str, BeforeValidator(_joined)]
Text = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) is int else value)]
Options = Annotated[dict[str, bool | int | float | str | list[float]], BeforeValidator(_table)]
Kinds = Annotated[dict[str, str | list[str | bool | int | float]], BeforeValidator(_column_kinds)]


def _setting(default: Any, description: str, free: bool = False, **limits: Any) -> Any:
    """A site's plan binds the server, unless a setting is declared `free`."""
    return Field(default, description=description, json_schema_extra={"free": free}, **limits)


class Settings(BaseModel):
    """One experiment. Empty text means "not set", since Flower's run config has no null."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        validate_default=True,
        alias_generator=lambda name: name.replace("_", "-"),
    )

    algorithm: str = _setting("fedavg", f"{', '.join(ALGORITHMS)}, or module:attr.")
    algorithm_options: Options = _setting(
        "", "The algorithm's own options, as in 'beta1 = 0.9, tau = 0.001'."
    )
    proximal_mu: NonNegativeFloat | Auto = _setting(
        "auto", "FedProx's mu, usually 0.01.", free=True
    )
    server_optimizer: str = _setting(
        "auto", f"{', '.join(OPTIMIZERS)}. auto is the algorithm's own, usually sgd."
    )
    server_learning_rate: PositiveFloat | Auto = _setting(
        "auto",
        "Scales the server's step. auto is the algorithm's own, or its optimizer's.",
        free=True,
    )
    server_momentum: BelowOne | Auto = _setting(
        "auto", "Momentum of the server's step. auto is the algorithm's own, usually 0.", free=True
    )
    weighting: str = _setting(
        "auto", "A client's weight: examples, as is usual, or uniform.", free=True
    )
    personal: Joined = _setting(
        "auto", "What stays with each client: none, norm, head, all, or names of modules."
    )
    aggregation: str = _setting("auto", f"mean, as is usual, or {', '.join(AGGREGATIONS)}.")
    tolerate: int = _setting(0, "Bad clients a round that a robust aggregation allows for.", ge=0)
    mixing: bool = _setting(True, "Mix each update with its nearest before a robust aggregation.")
    attack: str = _setting("none", f"{', '.join(ATTACKS)}: in a simulation, by the attackers.")
    attackers: int = _setting(0, "How many clients attack. The seed chooses them.", ge=0)
    attack_strength: float = _setting(0.0, "ALIE's z, or another's factor; 0 is the usual.", ge=0)

    dataset: str = _setting(
        "digits",
        f"{', '.join(DATASETS)}; the path of a table, an .npz, LEAF's JSON, or a folder of tables "
        "or images; or hf:NAME.",
    )
    synthetic_alpha: float = _setting(1.0, "For synthetic: the variance a, of the models.", ge=0)
    synthetic_beta: float = _setting(1.0, "For synthetic: the variance b, of the features.", ge=0)
    test_data: str = _setting("", "The path of your test set.")
    test_fraction: float = _setting(
        0.2, "Share of each class that is held out if your data has no test set.", ge=0, lt=1
    )
    data_dir: str = _setting("~/.cache/fedbloom", "Where downloads and decoded images are kept.")
    path_column: str = _setting("", "The column of image paths, if it has no usual name.")
    label_column: Text = _setting(
        "",
        "The column of labels, if it has no usual name. Without a header: first, last, or 1, 2...",
    )
    label_kind: str = _setting("auto", "class, or number for regression. auto goes by the labels.")
    group_column: Text = _setting(
        "", "Rows with one value here stay on one side of every split. none: not even by an id."
    )
    client_column: Text = _setting(
        "", "The column that names a row's client. For images in a folder a site: folder."
    )
    ignore_columns: Names = _setting("", "Columns that are not features, as in 'name, date'.")
    column_kinds: Kinds = _setting(
        "", "What columns hold, as in \"zip = 'category', sex = ['M', 'F']\". Default: detected."
    )
    missing_values: Names = _setting("", "Further spellings of a gap, as in 'UNK, -999'.")
    classes: Names = _setting("", "All labels, in order. Default: those in the data, sorted.")
    encoding: str = _setting("", "Of your CSV, as in cp1251. Default: detected.")
    decimal: str = _setting("", "Your CSV's decimal mark: a point or a comma. Default: detected.")
    feature_scaling: str = _setting(
        "auto", "For a table: standard, log (asinh) or none. auto is standard, or log under DP."
    )
    image_size: int = _setting(0, "Pixels a side; 0 suits the data and the model.", ge=0, le=2048)
    augment: bool = _setting(False, "Crop and flip training images at random.")

    model: str = _setting(
        "auto", "auto, logistic, mlp, lenet, a torchvision classifier's name, or module:attr."
    )
    weights: str = _setting("", "Start from the state dict in this file, or from 'torchvision'.")
    freeze: bool = _setting(False, "Train only the model's head, its last layer.")
    task: str = _setting("", "Your Task as module:attr, in place of dataset, partition and model.")

    num_clients: int = _setting(5, "The population.", ge=1, le=10_000_000)
    fraction_train: float = _setting(1.0, "Share of clients sampled each round.", gt=0, le=1)
    partition: str = _setting(
        "auto",
        f"{', '.join(PARTITIONS[1:])}, or a Flower Datasets partitioner as module:attr. auto is "
        "natural where the data names its clients, and else dirichlet.",
    )
    alpha: float = _setting(0.5, "For dirichlet and quantity: smaller is more skewed.", gt=0)
    labels_per_client: int = _setting(2, "For the labels partition.", ge=1)
    feature_noise: float = _setting(
        0.0, "Client i of N gets input noise of deviation feature-noise * (i + 1) / N.", ge=0
    )
    stragglers: Share = _setting(0.0, "Share of a cohort that takes a random part of its steps.")

    num_server_rounds: int = _setting(20, "Rounds to train. Also named rounds.", free=True, ge=1)
    local_epochs: int = _setting(5, "Passes over a client's data each round.", free=True, ge=1)
    batch_size: int = _setting(32, "Examples in a local step.", free=True, ge=1)
    learning_rate: float = _setting(0.01, "Of the local optimizer.", free=True, gt=0)
    learning_rate_decay: float = _setting(
        1.0, "Multiplies the rate after each round.", free=True, gt=0, le=1
    )
    momentum: BelowOne = _setting(0.9, "Of local SGD.", free=True)
    weight_decay: float = _setting(0.0, "Of local SGD.", free=True, ge=0)
    max_grad_norm: NonNegativeFloat | Auto = _setting(
        "auto",
        "Clips the uncorrected gradient; 0 is off. auto is 5, or off for your own Task.",
        free=True,
    )

    evaluate_every: int = _setting(
        1, "Rounds between evaluations; 0 is the last only.", free=True, ge=0
    )
    fraction_evaluate: Share = _setting(0.0, "Share of clients that evaluate on held-out examples.")
    holdout: float = _setting(
        0.2, "Share of its examples that a client holds out for fraction-evaluate.", gt=0, lt=1
    )
    validation: BelowOne | Auto = _setting(
        "auto", "Share that a client holds out for choices. auto is 0.2 under patience or a grid."
    )
    patience: int = _setting(
        0, "Stop after this many validations without gain; 0 is never.", free=True, ge=0
    )
    tensorboard: bool = _setting(False, "Also write TensorBoard events into the run folder.")

    quorum: Share | Auto = _setting(
        "auto", "Share of a cohort that a round needs, usually 0.5.", free=True
    )
    round_timeout: float = _setting(
        0.0, "Seconds that a client may take; 0 is no limit.", free=True, ge=0
    )
    node_timeout: float = _setting(600.0, "Seconds to wait for nodes.", free=True, gt=0)
    debug: bool = _setting(False, "Raise a client's error at once, with its traceback.")

    secure_aggregation: bool = _setting(
        False, "Mask updates, losses and scores, so that only their sum is seen."
    )
    min_examples: int = _setting(
        10, "The fewest patients that a site describes. A real one has it in its site.toml.", ge=1
    )
    secure_range: float = _setting(
        32.0, "The largest change of a value that can be masked.", free=True, gt=0
    )
    dp_level: str = _setting("client", "Whom differential privacy hides: a client, or an example.")
    dp_clip_norm: float = _setting(
        0.0, "Bounds a client's update or an example's gradient, for DP; 0 is off.", ge=0
    )
    dp_noise_multiplier: float = _setting(0.0, "The noise's deviation over dp-clip-norm.", ge=0)
    dp_epsilon: float = _setting(0.0, "A budget for the whole run, in place of a multiplier.", ge=0)
    dp_delta: float = _setting(1e-5, "The delta at which epsilon is given.", gt=0, lt=1)
    dp_public: Names = _setting(
        "", "What sites may tell without noise at the example level: examples, columns, classes."
    )

    seed: int = _setting(0, "Decides the partition, initial model, cohorts and batches.", ge=0)
    device: str = _setting("cpu", "A PyTorch device, such as cpu or cuda.")
    threads: int = _setting(
        1, "Threads a client. More speed up large models, but change the rounding.", ge=1, le=1024
    )
    kernels: bool = _setting(
        True, "Use compiled kernels on a CPU. They change only the rounding.", free=True
    )
    out: str = _setting("", "The run folder, which must be new. Default: a dated one in runs/.")
    resume: str = _setting("", "A run folder to continue.")

    _objects: dict[str, Any] = PrivateAttr({})

    @field_validator(*_NAMES)
    @classmethod
    def _known_name(cls, value: str, info: ValidationInfo) -> str:
        names = _NAMES[str(info.field_name)]
        if value not in names and (":" not in value or info.field_name not in CODE):
            raise ValueError(nearest(value, names))
        return value

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, value: str) -> str:
        try:
            return value and codecs.lookup(value).name.removesuffix("-sig")
        except LookupError:
            raise ValueError("Python knows no such encoding.") from None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        names = {name: getattr(self, name.replace("-", "_")) for name in _FOR_FILES + _FOR_BUILT_IN}
        usual = {"dataset": SITES, "partition": "dirichlet"}  # what a stored run has in their place
        given = [k for k, v in names.items() if v and v not in (DEFAULTS[k], usual.get(k))]
        if self.task and given:
            raise ValueError(f"{given[0]} has no effect on your own task. Leave one of them out.")
        if self.dataset in DATASETS and (unused := [n for n in given if n in _FOR_FILES]):
            raise ValueError(f"{unused[0]} is for your own files, but dataset is {self.dataset}.")
        if self.client_column and self.partition in set(PARTITIONS) - {"auto", "natural"}:
            raise ValueError(
                f"client-column makes the clients, so partition cannot be {self.partition}."
            )
        if self.classes and self.label_kind == "number":
            raise ValueError("A label that is a number has no classes. Leave one of them out.")
        if self.held_share + self.validation_share >= 1:
            raise ValueError("holdout and validation leave nothing to train on.")
        if self.attack != "none" and not self.attackers:
            raise ValueError("An attack needs attackers: how many clients make it.")
        cohort = cohort_size(self.fraction_train, self.num_clients)
        if self.secure_aggregation and self.level != "client" and cohort < 2:
            raise ValueError("secure-aggregation needs two or more clients a round.")
        return self

    @model_validator(mode="after")
    def _keeps_the_guarantee(self) -> Self:
        if bool(self.dp_noise_multiplier) + bool(self.dp_epsilon) != self.private:
            raise ValueError(
                "Differential privacy needs dp-clip-norm, and either dp-noise-multiplier or "
                "dp-epsilon."
            )
        if self.dp_level == "example" and not self.private:
            raise ValueError("dp-level needs dp-clip-norm, and dp-noise-multiplier or dp-epsilon.")
        if odd := set(self.dp_public) - {"examples", "columns", "classes"}:
            raise ValueError(f"dp-public takes examples, columns and classes, not {odd.pop()!r}.")
        voiding = {
            "fraction-evaluate publishes clients' metrics without noise": self.fraction_evaluate,
            "stragglers makes one client's work depend on the others": self.stragglers,
            "standard feature-scaling is learnt without noise": self.feature_scaling == "standard",
        }
        for reason, asked in voiding.items():
            if asked and self.private:
                raise ValueError(f"{reason}, which would void differential privacy.")
        return self

    @property
    def objects(self) -> Mapping[str, Any]:
        """Those of `CODE` that were given as objects. The setting itself holds only their name."""
        return self._objects

    @property
    def private(self) -> bool:
        return self.dp_clip_norm > 0

    @property
    def attacked(self) -> bool:
        return self.attack != "none"

    @property
    def level(self) -> str:
        """Of differential privacy, or empty text without it."""
        return self.dp_level if self.private else ""

    @property
    def unprotected(self) -> list[str]:
        """What a site must tell without noise, though it protects each example."""
        named = self.classes or self.label_kind == "number"
        told = (
            ["examples"] if self.task else ["examples", "columns", *([] if named else ["classes"])]
        )
        return told if self.level == "example" else []

    @property
    def scaling(self) -> str:
        usual = "log" if self.private else "standard"
        return usual if self.feature_scaling == "auto" else self.feature_scaling

    @property
    def held_share(self) -> float:
        return self.holdout if self.fraction_evaluate else 0.0

    @property
    def validation_share(self) -> float:
        """Of each client's examples or, under differential privacy, of the test set."""
        return VALIDATION * bool(self.patience) if self.validation == "auto" else self.validation

    def idle(self) -> list[str]:
        """Settings that were changed to no effect. No error, as runs may share one config."""
        values, usual = self.values(), DEFAULTS | UNDECLARED
        return [name for name in self.unread() if values[name] != usual[name]]

    def unread(self) -> list[str]:
        """Settings whose value makes no difference, given the others."""
        synthetic, own = self.dataset == "synthetic", bool(self.task)  # a Task can read any
        used = {
            "proximal-mu": self.algorithm == "fedprox" or self.algorithm not in ALGORITHMS,
            "alpha": own or (self.partition in ("auto", "dirichlet", "quantity") and not synthetic),
            "labels-per-client": own or self.partition == "labels",
            "synthetic-alpha": own or synthetic,
            "synthetic-beta": own or synthetic,
            "attackers": self.attacked,
            "attack-strength": self.attack not in ("none", "label-flip"),
            "holdout": self.fraction_evaluate,
            "secure-range": self.secure_aggregation,
            "dp-delta": self.private,
        }
        return [name for name, read in used.items() if not read]

    def nodes(self, workers: int) -> int:
        """How many nodes simulate the clients. Masks are between nodes, so those need several."""
        return max(workers, min(self.num_clients, 8) if self.secure_aggregation else 1)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Raises a one-line `SettingsError` for what is wrong."""
        named, plain = by_name(values), str | int | float | list | dict
        objects = {k: named[k] for k in CODE if not isinstance(named.get(k, ""), plain)}
        try:
            settings = cls.model_validate(named | {k: name_of(v) for k, v in objects.items()})
        except ValidationError as error:
            faults = {fault["loc"][:1]: _explain(fault) for fault in reversed(error.errors())}
            raise SettingsError(" ".join(reversed(faults.values()))) from None
        settings._objects = objects
        return settings

    @classmethod
    def stored(cls, values: Mapping[str, Any]) -> Self:
        """A run's or a kit's. In release 0.1 it held nothing out for patience, and goes on so."""
        return cls.parse({"validation": 0, **values} if values.get("patience") else values)

    def values(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True)

    def replace(self, **changes: Any) -> Self:
        values = self.values() | by_name(changes)
        kept = {k: thing for k, thing in self._objects.items() if values[k] == getattr(self, k)}
        return self.parse(values | kept)


DEFAULTS: dict[str, Any] = {str(f.alias): f.default for f in Settings.model_fields.values()}
FREE = {
    str(f.alias) for f in Settings.model_fields.values() if f.json_schema_extra == {"free": True}
}
# Each topic begins at one setting, and goes on in the order of their declaration.
_FIRSTS = {
    "algorithm": "Method",
    "aggregation": "Robust aggregation and attacks",
    "dataset": "Data",
    "path-column": "Reading your files",
    "model": "Model",
    "num-clients": "Clients",
    "num-server-rounds": "Training",
    "evaluate-every": "Evaluation",
    "quorum": "Faults",
    "secure-aggregation": "Privacy",
    "seed": "The run and the machine",
}
UNDECLARED = {"proximal-mu": 0.01, "quorum": 0.5}  # for "auto", if the algorithm has none


def by_topic() -> dict[str, list[FieldInfo]]:
    topics: dict[str, list[FieldInfo]] = {}
    for field in Settings.model_fields.values():
        topics.setdefault(_FIRSTS.get(str(field.alias)) or [*topics][-1], []).append(field)
    return topics


def cohort_size(fraction: float, clients: int) -> int:
    return max(1, int(round(fraction * clients, 6)))


def spelt_as_setting(key: str) -> str:
    return "num-server-rounds" if key == "rounds" else key.replace("_", "-")


def by_name(values: Mapping[str, Any]) -> dict[str, Any]:
    """Key `values` by the settings' names as TOML spells them. Paths become text."""
    named = {}
    for key, value in values.items():
        if (name := spelt_as_setting(key)) == "compare":
            raise SettingsError("A [compare] table is for `fedbloom compare`.")
        if name not in DEFAULTS:
            raise SettingsError(f"There is no setting {key!r}. {nearest(name, DEFAULTS)}")
        if name in named:
            raise SettingsError(f"{name} is given twice, under two spellings.")
        if isinstance(value, bool) and not isinstance(DEFAULTS[name], bool):
            raise SettingsError(f"{name} cannot be {value}: it is not a switch.")
        # A Path is never a name: Path("mnist") is a folder.
        named[name] = os.path.join(".", value) if isinstance(value, Path) else value  # noqa: PTH118
    return named


def name_of(thing: Any) -> str:
    owner = thing if hasattr(thing, "__qualname__") else type(thing)
    return f"{owner.__module__}:{owner.__qualname__}"


def _explain(fault: Any) -> str:
    reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "It should")
    reason += "" if reason.endswith((".", "?")) else "."
    return f"{fault['loc'][0]} cannot be {fault['input']!r}. {reason}" if fault["loc"] else reason
