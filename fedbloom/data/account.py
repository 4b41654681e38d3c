"""Says in a few lines how the data was read."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from fedbloom.core.wire import Vector
from fedbloom.data import holdings
from fedbloom.data.examples import Data
from fedbloom.data.groups import Groups
from fedbloom.data.holdings import Findings, Holdings
from fedbloom.data.identifiers import COUNTER, RARE
from fedbloom.data.listing import Listing
from fedbloom.data.schema import Schema
from fedbloom.settings import Settings

_KINDS = {"number": "numbers", "category": "categories", "yes/no": "yes or no", "date": "dates"}
_DROPPED = {"empty": "empty", "category": "no common category"}
_MOST_NOTES = 12


def of_holdings(
    told: Mapping[str, Holdings],
    schema: Schema,
    draft: Schema,
    settings: Settings,
    labels: Vector | None = None,
) -> list[str]:
    """`draft` has the features that fitting has dropped too."""
    total, where = sum(site.count for site in told.values()), Path(next(iter(told))).name
    if len(told) > 1:
        where = f"{len(told):,} parts ({_some(f'{n}: {s.count:,}' for n, s in told.items())})"
    if schema.unnamed:
        where += ", without a header"
    left_out = holdings.left_out(told)
    for name in set(draft.features) - set(schema.features):
        left_out[name] = _DROPPED.get(draft.form(name).kind, "unknown to the weights")
    lines = [
        f"Read {_count(total, 'image' if schema.images else 'row')} from {where}.",
        _label(schema, settings, labels),
        _images(schema) if schema.images else _features(schema),
        *_left_out(left_out),
    ]
    if 0 < max(len(site.classes) for site in told.values()) < len(schema.classes):
        lines += notes(["no part has all the classes, so check that they write their labels alike"])
    return lines


def of_site(told: Holdings, found: Findings) -> str:
    lines = [f"{found.count:,} examples"]
    if told.classes:
        lines[0] += f" of the classes {', '.join(told.classes)}"
    if told.shape:
        lines[0] += f", shape {told.shape}"
    if forms := {name: form for name, form in told.features.items() if form.kind != "empty"}:
        lines.append(_features(Schema(classes=(), shape=()).with_features(forms)))
    lines += _left_out(told.left_out) + notes(f"it has no column {name!r}" for name in told.absent)
    if found.patients < found.count - found.held - found.validation:
        lines.append(f"Those that it trains on are of {found.patients:,} patients.")
    if told.withheld:
        lines += notes(
            [f"it withholds {told.withheld} class(es) that fewer than min-examples have"]
        )
    if found.held and not found.scored:
        lines += notes(
            [f"it holds out {found.held}, fewer than min-examples, so it sends no scores"]
        )
    return "\n     ".join(lines)


def of_split(data: Data, groups: Groups) -> list[str]:
    held = sum(len(split.held) for split in data.splits)
    validation = sum(len(split.validation) for split in data.splits)
    trained = len(data.train) - held - validation
    text = f"Split: {trained:,} train at {_count(len(data.members), 'client')}"
    if validation:
        text += f", {validation:,} validate"
    if held:
        text += f", {held:,} are held out there"
    if len(data.test):
        text += f", and {len(data.test):,} are the test set."
    else:
        text += ", and there is no test set" + ("." if held else ", so nothing is scored.")
    together = [f"share {name!r}" for name in groups.by]
    if groups.copies:
        together.append(f"are equal ({_count(groups.copies, 'repeat')})")
    return [f"{text} Examples that {' or '.join(together)} stay together." if together else text]


def of_parts(parts: Sequence[Listing], tests: Sequence[Listing], draft: Schema) -> list[str]:
    """Remarks on each file, and on those that seem to write a column in different ways."""
    files = [*parts, *tests]
    if len(files) == 1:
        return list(parts[0].remarks)
    said = [f"{Path(part.source).name}: {remark}" for part in files for remark in part.remarks]
    known, categories = draft.without_empty(), dict[str, dict[str, Iterable[str]]]()
    bare: dict[str, str] = {}  # a file that gives no unit to a column that has one
    for part in files if not draft.images else ():
        file, found = Path(part.source).name, part.named_as(known).columns.items()
        texts = {
            n: c.texts.values for n, c in found if c.texts and known.form(n).kind == "category"
        }
        categories[file] = dict(texts)
        plain = (n for n, c in found if c.form.kind == "number" and not c.form.unit)
        bare |= {name: file for name in plain if known.form(name).unit}
    units = [
        f"{file} gives {name!r} no unit. Is it in {known.form(name).unit}, as in another file?"
        for name, file in bare.items()
    ]
    return said + strangers(categories) + units


def strangers(sites: Mapping[str, Mapping[str, Iterable[str]]]) -> list[str]:
    """`sites` has each one's categories by column."""
    said = {}
    for (one, ours), (other, theirs) in pairwise(sites.items()):
        for name in ours.keys() & theirs.keys():
            a, b = (set(side[name]) - {""} for side in (ours, theirs))
            if min(len(a), len(b)) > 1 and a.isdisjoint(b):
                said[name] = (
                    f"{one} and {other} share no category of {name!r}. Are they spelt alike?"
                )
    return [said[name] for name in sorted(said)]


def notes(remarks: Iterable[str]) -> list[str]:
    lines = [f"Note: {remark}{'' if remark[-1] == '?' else '.'}" for remark in remarks]
    if len(lines) > _MOST_NOTES:
        lines[_MOST_NOTES:] = [f"Note: and {len(lines) - _MOST_NOTES} more."]
    return lines


def _label(schema: Schema, settings: Settings, labels: Vector | None) -> str:
    name = f"Label {schema.label_column!r}" if schema.label_column else "Label"
    if scale := schema.label:
        spread = "" if settings.private else f", around {scale.mean:.4g} ± {scale.std:.3g}"
        return f"{name}: a number{spread}."
    classes: Sequence[str] = schema.classes
    if labels is not None:
        counts = np.bincount(labels, minlength=len(classes))
        classes = [f"{text[:30]}: {count:,}" for text, count in zip(classes, counts, strict=True)]
    return f"{name}: {len(classes):,} classes ({_some(classes)})."


def _left_out(left_out: Mapping[str, str]) -> list[str]:
    by_reason = _grouped((why, name or "(unnamed)") for name, why in sorted(left_out.items()))
    listed = "; ".join(f"{_some(names)} ({why})" for why, names in by_reason.items())
    guessed = any(why.startswith((COUNTER, RARE)) for why in by_reason)
    hint = " To keep one, say what it is in column-kinds." if guessed else ""
    return [f"Left out: {listed}.{hint}"] if listed else []


def _images(schema: Schema) -> str:
    channels, height, width = schema.decoded
    levels = " from {:g} to {:g}".format(*schema.levels) if schema.levels else ""
    return f"Images: {width} x {height}, {'grey' if channels == 1 else 'in colour'}{levels}."


def _features(schema: Schema) -> str:
    pairs = [(_KINDS[schema.form(name).kind], name) for name in schema.features]
    pairs += [("with gaps", name) for name, form in schema.forms.items() if form.gaps]
    pairs += [("with far values drawn in", name) for name, form in schema.forms.items() if form.log]
    told = "; ".join(f"{kind}: {_some(names)}" for kind, names in _grouped(pairs).items())
    return f"{_count(len(schema.features), 'feature')}; {told}."


def _grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    groups = defaultdict[str, list[str]](list)
    for group, name in pairs:
        groups[group].append(name)
    return groups


def _some(items: Iterable[str], most: int = 8) -> str:
    names = [name if name.isprintable() else repr(name) for name in items]
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(name[:40] for name in names[:most]) + rest


def _count(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'' if number == 1 else 's'}"
