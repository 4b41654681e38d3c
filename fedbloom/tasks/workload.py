"""A task made ready for a run: its data loaded once, and one model that all clients share."""

import io
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset

from fedbloom import files, references, seeds
from fedbloom.core.layout import Layout, Role
from fedbloom.core.wire import Model, Vector
from fedbloom.data import splits
from fedbloom.data.examples import Split, checksum
from fedbloom.data.groups import in_order
from fedbloom.data.schema import Schema
from fedbloom.errors import DataError, SettingsError, explained
from fedbloom.kernels.serving import kernels_of
from fedbloom.models import personal, pretrained, saved, tensors, wrappers
from fedbloom.settings import Settings
from fedbloom.tasks import batches, metrics
from fedbloom.tasks.collation import Pair, to_device
from fedbloom.tasks.objective import Loss, Objective, cross_entropy
from fedbloom.tasks.supervised import Supervised
from fedbloom.tasks.survey import Survey, survey
from fedbloom.tasks.synthetic import Synthetic
from fedbloom.tasks.targets import target_of
from fedbloom.tasks.task import Task, own_method

_KEPT_DATASETS = 1024
_SHORTEST_STRETCH = 4  # batches


class Workload:
    def __init__(self, task: Task) -> None:
        if task.settings.max_grad_norm == "auto":
            task.settings = task.settings.replace(max_grad_norm=task.max_grad_norm)
        if task.settings.partition == "auto":
            task.settings = task.settings.replace(partition="dirichlet")
        self.task, self.settings, self.target = task, task.settings, target_of(task.data_schema)
        self.device = _device(self.settings.device)
        self.collate, self.forward = own_method(task, "collate"), own_method(task, "forward")
        self.metrics = own_method(task, "metrics")
        self.loss: Loss = own_method(task, "loss") or self.target.loss
        self.cross_entropy = self.loss is cross_entropy
        self._data = lru_cache(_KEPT_DATASETS)(self._load_data)
        schema = task.data_schema if self.settings.partition == "natural" else None
        self.client_names: Sequence[str] = schema.clients if schema else ()
        self.kept_state: list[str] = []  # attributes that the trial batch has changed
        torch.set_num_threads(self.settings.threads)
        self.renew_model()
        state = self._state()
        stopped = set(map(id, pretrained.stopped(self.model)))
        frozen = {n: Role.FROZEN for n, t in state.items() if id(t) in stopped}
        self.layout = Layout({**tensors.layout_of(state, self.model.parameters()).roles, **frozen})

    @property
    def head(self) -> tuple[str, ...]:
        return self.task.data_schema.head if self.task.data_schema else ()

    def set_personal(self, which: str, twins: bool) -> None:
        own, frozen = personal.find(self.model, which, self.head), self.layout.named(Role.FROZEN)
        names = {name for name, t in self._state().items() if id(t) in own}.difference(frozen)
        if own and not names:
            raise SettingsError(f"personal is {which}, but all of that is frozen. Let it train.")
        self.layout = self.layout.with_personal(names)
        self.first_twin = {n: a.copy() for n, a in self.exchanged().items()} if twins else {}
        self.own_models = twins or bool(names)  # whether each client has one

    def renew_model(self) -> None:
        seeds.seed_globals(self.settings.seed, "model")
        model = self.task.model()
        if not isinstance(model, nn.Module):
            raise SettingsError(f"The model must be an nn.Module, not a {type(model).__name__}.")
        self._offered = [p for p in model.to(self.device).parameters() if p.requires_grad]
        if not self._offered:
            raise SettingsError("The model has no trainable parameters.")
        self.model, self.options = model, saved.options(model)
        self.objective = Objective(model, self.loss, self.forward, self.settings.kernels)
        if any(map(nn.parameter.is_lazy, model.parameters())):
            batch = self.first_batch(self.all_data(0), 1)
            seeds.seed_globals(self.settings.seed, "lazy layers")
            model.eval()
            with torch.no_grad():
                self.objective.output(self.objective.inputs(*batch))
        tensors.check_can_travel(tensors.state_of(model))
        self._freeze_the_rest()
        self._names = wrappers.plain_names(model)
        self._scratch = {n: b.clone() for n, b in model.named_buffers() if n not in self._names}

    def optimizer(self) -> torch.optim.Optimizer:
        return self.task.optimizer(list(self._offered))

    def first_batch(self, data: Dataset[Any], size: int, augmented: bool = False) -> Pair:
        """On the model's device, as in training only after `augment`. Examples may repeat."""
        inputs, targets = batches.fetcher(data, self.collate)(
            torch.arange(size) % batches.count(data)
        )
        inputs = self.task.augment(inputs) if augmented else inputs
        return to_device(inputs, self.device), to_device(targets, self.device)

    def _freeze_the_rest(self) -> None:
        """What the task's own optimizer does not hold."""
        self.own_optimizers: list[torch.optim.Optimizer] = []
        if not own_method(self.task, "optimizer"):
            return
        with explained(SettingsError, "The task cannot make its optimizer"):
            made = wrappers.listed(self.optimizer())
            self.own_optimizers = wrappers.real_optimizers(made)
        if any(isinstance(each, torch.optim.lr_scheduler.LRScheduler) for each in made):
            raise SettingsError(
                "The task's optimizer() gives a scheduler. Set learning-rate-decay in its place, "
                "or keep your own loop."
            )
        held = set(map(id, wrappers.parameters_of(self.own_optimizers)))
        if held - set(map(id, self.model.parameters())):
            raise SettingsError(
                "The task's optimizer holds a parameter that is not the model's, which would pass "
                "from client to client and never reach the server. Make it a part of the model."
            )
        for parameter in self._offered:
            parameter.requires_grad_(id(parameter) in held)

    def _state(self) -> dict[str, torch.Tensor]:
        return {self._names[name]: t for name, t in tensors.state_of(self.model).items()}

    def warm_up(self) -> None:
        """Load what a process's first step would, lest those seconds count against a client."""
        if self.settings.round_timeout:
            torch.optim.SGD([torch.zeros(1)])
            if self.settings.kernels:
                kernels_of(self.model).load()

    def reset_scratch(self) -> None:
        """Undo what one client did to buffers outside the state dict, before the next."""
        for name, initial in self._scratch.items():
            owner, _, attribute = name.rpartition(".")
            setattr(self.model.get_submodule(owner), attribute, initial.clone())

    def exchanged(self) -> dict[str, Vector]:
        """What travels each round: all but frozen tensors, and tied ones only once."""
        first: dict[int, tuple[str, Vector]] = {}
        for name, tensor in self._state().items():
            if self.layout.roles[name] is not Role.FROZEN:
                first.setdefault(id(tensor), (name, tensors.as_numpy(tensor)))
        return dict(first.values())

    def load_model(self, model: Model) -> None:
        tensors.load(self.model, list(model.values()), list(model))

    def save_model(self, path: Path, model: Model, without: Collection[str] = ()) -> None:
        self.load_model(model)
        state = saved.state_dict(self.model)
        for name in without:
            del state[name]
        buffer = io.BytesIO()  # torch would report a full disk as a garbled RuntimeError
        torch.save(state, buffer)
        with files.replacing(path) as file:
            file.write(buffer.getbuffer())

    def evaluate(self, data: Dataset[Any]) -> metrics.Tally:
        return metrics.total([self.score(data, self.stretches(data, 1)[0])], self.metrics)

    def stretches(self, data: Dataset[Any], most: int) -> list[range]:
        """Where each batch of an evaluation begins, in parts that can be scored apart."""
        # A model may need far more memory for an example than its input suggests.
        largest = self.task.evaluation_batch_size or 4 * self.settings.batch_size
        starts = metrics.batch_starts(data, self.collate, largest)
        each = max(_SHORTEST_STRETCH, -(-len(starts) // most))
        return [starts[i : i + each] for i in range(0, len(starts) or 1, each)]

    def score(self, data: Dataset[Any], starts: range) -> metrics.Scored:
        self.reset_scratch()
        stream = batches.in_order(data, starts, self.collate)
        return metrics.score(
            self.objective, stream, self.metrics, self.target.sums, batches.count(data)
        )

    def model_checksum(self) -> int:
        """Of the input, the shapes and the frozen values, which each process finds by itself."""
        state, schema = self._state(), self.task.data_schema
        own = {plain: name for name, plain in self._names.items()}
        shapes = [f"{own[n]} {state[n].shape} {state[n].dtype}" for n in self.exchanged()]
        if schema:
            shapes.append(schema.model_dump_json(include={"shape", "log", "imagenet"}))
        frozen = [p for p in self.model.parameters() if not p.requires_grad]
        return checksum(shapes, *map(tensors.as_numpy, frozen + pretrained.stopped(self.model)))

    def checksums(self) -> dict[str, int]:
        return {"data": self.survey.checksum, "model": self.model_checksum()}

    def all_data(self, client: int) -> Dataset[Any]:
        return self._data(client)[0]

    def train_data(self, client: int) -> Dataset[Any]:
        return self._data(client)[1]

    @cached_property
    def pooled_data(self) -> Dataset[Any]:
        """What all clients train on."""
        parts = [
            self.train_data(client) for client in np.flatnonzero(self.survey.sizes > 0).tolist()
        ]
        return batches.joined(parts, self.collate)

    def held_out(self, client: int, validating: bool = False) -> Dataset[Any]:
        return self._data(client)[3 if validating else 2]

    def patients(self, client: int) -> Split:
        """Whose each example is, in each part of its data. Each part counts from 0."""
        whole, *parts = self._data(client)
        whose = self._whose(client, batches.count(whole))
        rows = (whose if part is whole else whose[vars(part)["indices"]] for part in parts)
        return Split(*map(in_order, rows))

    def _whose(self, client: int, size: int) -> Vector:
        if (told := self.task.patients(client)) is None:
            return np.arange(size)
        if np.shape(told) != (size,):
            raise DataError("The task's patients() must give one value for each example.")
        return in_order(np.asarray(told))

    def patient_counts(self) -> Vector:
        """How many each client trains on."""
        if self.survey.patients is not None:
            return self.survey.patients
        if not own_method(self.task, "patients"):
            return self.train_sizes()
        clients = np.flatnonzero(self.survey.sizes > 0).tolist()
        return np.array([self.patients(client).trained.max() + 1 for client in clients])

    def account(self) -> Sequence[str]:
        """How the data was read or, where the task does not say, how much there is."""
        if self.task.data_account:
            return self.task.data_account
        sizes, test = self.train_sizes().clip(0), self.test_data
        text = f"{sizes.sum():,} examples train at {len(sizes):,} client(s), "
        text += f"from {sizes.min():,} to {sizes.max():,} each."
        parts = {"are held out there": self.held_out_sizes(), "validate": self.held_out_sizes(True)}
        counts = {words: int(part.sum()) for words, part in parts.items()}
        counts["are the test set"] = 0 if test is None else batches.count(test)
        return [" ".join([text, *(f"{n:,} {words}." for words, n in counts.items() if n)])]

    def train_sizes(self) -> Vector:
        return np.asarray(self.survey.sizes - self.held_out_sizes() - self.held_out_sizes(True))

    def held_out_sizes(self, validating: bool = False) -> Vector:
        if (held := self.survey.held_out) is None:
            return splits.held_out_sizes(self.survey.sizes, self.settings)[validating]
        told = self.survey.validation if validating else held
        return np.zeros_like(held) if told is None else told

    def scored_sizes(self, validating: bool = False) -> Vector:
        """Without the examples of sites that have too few to send their scores."""
        allowed = self._may_tell(validating)
        return self.held_out_sizes(validating) * (1 if allowed is None else allowed)

    def silent(self, validating: bool = False) -> list[str]:
        """The names of those sites."""
        if (allowed := self._may_tell(validating)) is None:
            return []
        return [name for name, may in zip(self.client_names, allowed, strict=False) if not may]

    def _may_tell(self, validating: bool) -> Vector | None:
        return self.survey.validated if validating else self.survey.scored

    @property
    def test_data(self) -> Dataset[Any] | None:
        return self.at_server[False]

    @cached_property
    def at_server(self) -> tuple[Dataset[Any] | None, ...]:
        """The test set, and the part of it that validates where the clients may not."""
        s = self.settings
        seeds.seed_globals(s.seed, "test data")
        if (data := self.task.test_data()) is None or not (size := batches.count(data)):
            return None, None
        if not (s.private and s.validation_share):
            return data, None
        parts = splits.of_test_set(size, s)
        return tuple(Subset(data, part.tolist()) if len(part) else None for part in parts)

    @cached_property
    def survey(self) -> Survey:
        if told := self.task.survey_data():
            return told
        clients = self.settings.num_clients
        found = survey(self.all_data, clients, self.test_data, self._drawn_anew)
        if not (own_method(self.task, "patients") and splits.any_at_clients(self.settings)):
            return found
        held = np.zeros((2, clients), np.int64)  # whole patients, so not by the sizes alone
        for client in np.flatnonzero(found.sizes > 0).tolist():
            held[:, client] = [*map(batches.count, self._data(client)[2:])]
        return replace(found, held_out=held[0], validation=held[1])

    def _drawn_anew(self) -> Any:
        seeds.seed_globals(self.settings.seed, "other test data")
        return self.task.test_data()

    def _load_data(self, client: int) -> tuple[Dataset[Any], ...]:
        """All of a client's data, and then each part of its `Split`."""
        seeds.seed_globals(self.settings.seed, "data", client)
        data = _examples(self.task.train_data(client))
        split = Split(np.arange(0), np.arange(0))
        if told := self.task.holdout_split(client):
            split = Split(*told)
        elif splits.any_at_clients(self.settings):
            split = splits.at_client(
                self._whose(client, batches.count(data)), client, self.settings
            )
        if not len(split.held) + len(split.validation):
            return data, data, Subset(data, []), Subset(data, [])
        return data, *(Subset(data, part.tolist()) for part in split)


def _examples(data: Dataset[Any]) -> Dataset[Any]:
    given: Any = data
    if isinstance(given, DataLoader):
        raise DataError("train_data gives a DataLoader. Return its Dataset: the run makes batches.")
    if type(given) is tuple and given and all(hasattr(part, "shape") for part in given):
        raise DataError("train_data gives whole arrays. Return TensorDataset(inputs, targets).")
    return data


def task_for(settings: Settings, folder: Path | None = None) -> Task:
    """A run that has begun in `folder` keeps the preparation of inputs that it began with."""
    _device(settings.device)  # before any data is read
    if settings.task:
        return own_task(settings)
    stored = None
    with suppress(OSError, ValueError):  # then it is worked out, checked and written again
        stored = Schema.read(folder / "data.json") if folder else None
    if settings.dataset == "synthetic":
        return Synthetic(settings, stored)
    return Supervised.load(settings, stored)


def own_task(settings: Settings) -> Task:
    seeds.seed_globals(settings.seed, "task")
    found = references.find(settings, "task")
    with explained(SettingsError, f"task: cannot make {settings.task}"):
        task = found() if isinstance(found, type) and issubclass(found, Task) else found
    if not isinstance(task, Task):
        raise SettingsError(f"task: {settings.task} is not a fedbloom.Task or a subclass of it.")
    task.settings = settings
    return task


def _device(name: str) -> torch.device:
    try:
        torch.zeros(1, device=name).item()
    except Exception as error:
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise SettingsError(f"device cannot be {name!r} on this machine: {reason}.") from error
    return torch.device(name)
