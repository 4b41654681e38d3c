"""Fits a schema to the training rows, from what sites can tell and add up."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from fedbloom.core.wire import Vector
from fedbloom.data import declared, scaling
from fedbloom.data.holdings import Findings
from fedbloom.data.schema import Feature, Scale, Schema
from fedbloom.errors import DataError, SettingsError
from fedbloom.settings import Settings

# The `scaling.moments` of these features, and of the label if there is one window more.
Moments: TypeAlias = Callable[[Sequence[str], Vector], Vector]
MOST_CATEGORIES = 100
_DECLARE = "Differential privacy fits nothing to the data, so declare"


def fitted(
    draft: Schema,
    found: Sequence[Findings],
    measure: Moments,
    settings: Settings,
    earlier: Schema | None,
) -> Schema:
    """Weights of an `earlier` run bring their own features."""
    label = draft.label_column or "label"
    lows, highs = ([f.levels[i] for f in found if f.levels] for i in (0, 1))
    schema = draft.but(levels=rounded(min(lows), max(highs))) if lows else draft
    inherited = earlier is not None and bool(earlier.features)
    if not (draft.images or inherited):
        schema = draft.with_features(_forms(draft, found, settings))
        schema = schema.but(log=settings.scaling == "log")
    given = declared.scales(settings, [*schema.features, label])
    if schema.label and settings.private and label not in given:
        raise SettingsError(
            f"{_DECLARE} the label's range in column-kinds, as in \"'{label}' = '0 to 100'\"."
        )
    names = [name for name in schema.features if schema.form(name).kind != "category"]
    scaled = settings.scaling == "standard" and not inherited
    names = [name for name in names if scaled and name not in given]
    robust = [True] * len(names) + [False] * bool(schema.label and label not in given)
    scales, forms = dict(given), {name: schema.form(name) for name in schema.features}
    if robust:
        fits = scaling.fit(lambda windows: measure(names, windows), robust)
        for name, fit in zip([*names, label], fits, strict=False):
            scales[name] = Scale(mean=fit.mean, std=fit.spread)
            if fit.log:
                forms[name] = forms[name].model_copy(update={"log": True})
    if scales.keys() & forms.keys():
        each = [scales.get(name, Scale()) for name in forms]
        schema = schema.with_features(forms)
        schema = schema.but(mean=[s.mean for s in each], std=[s.std for s in each])
    return schema.but(label=scales[label]) if schema.label else schema


def rounded(low: float, high: float) -> tuple[float, float]:
    """Outwards, on a grid that is the same whether sites round first or only the server does."""
    step = 2.0 ** np.ceil(np.log2(max(abs(low), abs(high)) or 1)) / 32
    black = float(np.floor(low / step) * step)
    return black, float(np.ceil(high / step) * step)


def check_declared(forms: Mapping[str, Feature], settings: Settings) -> None:
    unlisted = [n for n, form in forms.items() if form.kind == "category" and not form.categories]
    if settings.private and unlisted:
        raise SettingsError(
            f"{_DECLARE} the categories of {', '.join(map(repr, unlisted))} in column-kinds, as in "
            f"\"'{unlisted[0]}' = ['a', 'b']\". Or name them in ignore-columns."
        )


def _forms(draft: Schema, found: Sequence[Findings], settings: Settings) -> dict[str, Feature]:
    """Without the columns that would give the model nothing."""
    counts = {name: Counter[str]() for name, f in draft.forms.items() if f.kind == "category"}
    gaps: set[str] = set()
    for site in found:
        for name, found_there in site.categories.items():
            counts.get(name, Counter()).update(found_there)  # by how many sites name each
        gaps.update(site.gaps)
    check_declared(draft.forms, settings)
    forms = {}
    for name in draft.features:
        form = draft.form(name)
        if name in counts and not form.categories:
            form = form.model_copy(update={"categories": commonest(counts[name])})
        if form.kind != "empty" and form.width:
            forms[name] = form.model_copy(update={"gaps": True}) if name in gaps else form
    if not forms:
        raise DataError("No feature is left: each is empty, or has no category that is common.")
    return forms


def commonest(counts: Mapping[str, int]) -> tuple[str, ...]:
    return tuple(sorted(sorted(counts, key=lambda name: (-counts[name], name))[:MOST_CATEGORIES]))
