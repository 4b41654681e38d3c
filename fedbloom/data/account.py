"""Says in a few lines how the data was read."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from fedbloom.data import holdings
from fedbloom.data.examples import Data
from fedbloom.data.groups import Groups
from fedbloom.data.holdings import Holdings
from fedbloom.data.listing import Listing
from fedbloom.data.schema import Schema

_KINDS = {"number": "numbers", "category": "categories", "yes/no": "yes or no", "date": "dates"}


def of_files(
    data: Data,
    parts: Sequence[Listing],
    tests: Sequence[Listing],
    told: Mapping[str, Holdings],
    draft: Schema,
    groups: Groups,
    remarks: Sequence[str],
) -> list[str]:
    schema, held = data.schema, sum(len(out) for _, out in data.splits)
    counts = np.zeros(0, np.int64)
    if schema.classes:
        labels = [data.train.labels, *[data.test.labels] * (not tests)]
        counts = np.bincount(np.concatenate(labels), minlength=len(schema.classes))
    split = [f"{len(data.train) - held:,} train at {_count(len(data.members), 'client')}"]
    split += [f"{held:,} are held out there"] * bool(held)
    tested = f"{len(data.test):,} are the test set" if len(data.test) else "there is no test set"
    few = " (too few examples or groups)" * (not len(data.test) and not held)
    together = [f"share {name!r}" for name in groups.by]
    together += [f"are equal ({_count(groups.copies, 'repeat')})"] * bool(groups.copies)
    stay = f" Examples that {' or '.join(together)} stay together." * bool(together)
    several = len(parts) + len(tests) > 1
    said = [
        f"{Path(part.source).name}: {remark}" if several else remark
        for part in (*parts, *tests)
        for remark in part.remarks
    ]
    return [
        *of_holdings(told, schema, draft, counts.tolist()),
        f"Split: {', '.join(split)}, and {tested}{few}.{stay}",
        *(f"Note: {remark}." for remark in [*remarks, *said[:12]]),
        *[f"Note: and {len(said) - 12} more."] * (len(said) > 12),
    ]


def of_holdings(
    told: Mapping[str, Holdings], schema: Schema, draft: Schema, counts: Sequence[int] = ()
) -> list[str]:
    """`draft` has the features that fitting has dropped too, and `counts` are of the classes."""
    total, sample = sum(site.count for site in told.values()), next(iter(told.values()))
    each = _some(f"{name}: {site.count:,}" for name, site in told.items())
    where = Path(next(iter(told))).name if len(told) == 1 else f"{len(told):,} parts ({each})"
    bare = ", without a header" * bool(schema.unnamed)
    classes = [f"{name}: {count:,}" for name, count in zip(schema.classes, counts, strict=False)]
    label = f"{len(schema.classes):,} classes ({_some(classes or schema.classes)})"
    if schema.label:
        label = f"a number, around {schema.label.mean:.4g} ± {schema.label.std:.3g}"
    lines = [
        f"Read {_count(total, 'image' if schema.images else 'row')} from {where}{bare}.",
        f"Label{f' {sample.label!r}' * bool(sample.label)}: {label}.",
        _images(schema) if schema.images else _features(schema),
    ]
    left_out = holdings.left_out(told)
    for name in set(draft.features) - set(schema.features):
        reasons = {"empty": "empty", "category": "no common category"}
        left_out[name] = reasons.get(draft.form(name).kind, "unknown to the weights")
    return lines + _left_out(left_out)


def of_site(told: Holdings) -> str:
    classes = f" of the classes {', '.join(told.classes)}" if told.classes else ""
    first = f"{told.count:,} examples{classes}" + (f", shape {told.shape}" if told.shape else "")
    forms = {name: form for name, form in told.features.items() if form.kind != "empty"}
    features = [_features(Schema(classes=(), shape=()).with_features(forms))] if forms else []
    return "\n     ".join([first, *features, *_left_out(told.left_out)])


def _left_out(left_out: Mapping[str, str]) -> list[str]:
    by_reason = _grouped((why, name or "(unnamed)") for name, why in sorted(left_out.items()))
    listed = "; ".join(f"{_some(names)} ({why})" for why, names in by_reason.items())
    return [f"Left out: {listed}."] * bool(listed)


def _images(schema: Schema) -> str:
    channels, height, width = schema.decoded
    levels = " from {:g} to {:g}".format(*schema.levels) if schema.levels else ""
    return f"Images: {width} x {height}, {'grey' if channels == 1 else 'in colour'}{levels}."


def _features(schema: Schema) -> str:
    kinds = _grouped((_KINDS[schema.form(name).kind], name) for name in schema.features)
    told = [f"{kind}: {_some(names)}" for kind, names in kinds.items()]
    for what, names in _grouped(
        (what, name)
        for name, form in schema.forms.items()
        for what, has in (("with gaps", form.gaps), ("with far values drawn in", form.log))
        if has
    ).items():
        told.append(f"{what}: {_some(names)}")
    return f"{_count(len(schema.features), 'feature')}; {'; '.join(told)}."


def _grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    groups = defaultdict[str, list[str]](list)
    for group, name in pairs:
        groups[group].append(name)
    return groups


def _some(items: Iterable[str], most: int = 8) -> str:
    names = [name if name.isprintable() else repr(name) for name in items]
    rest = f" and {len(names) - most:,} more" * (len(names) > most)
    return ", ".join(name[:40] for name in names[:most]) + rest


def _count(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'s' * (number != 1)}"
