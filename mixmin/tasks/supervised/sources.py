"""Labelled public sets as sources: a whole set, each of its labels, or each value of a column."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mixmin.config.data import Public
from mixmin.data.cells import folded
from mixmin.data.disk_array import DiskArray
from mixmin.data.labels import POSITIVE
from mixmin.data.records import Records
from mixmin.data.sources import MAX_SOURCES, SINGLE_OUTPUT, Sources
from mixmin.errors import InputError

NO_LABEL = -1
CLUSTER = ""
"""The attribute by which a modality puts a set's records in clusters. No column can be asked for by it."""

Labelled = Records[DiskArray]
"""Records whose inputs are arrays of one shape."""


@dataclass(frozen=True)
class LabelSources:
    sources: Sources
    domains: list[Labelled]
    label_indices: NDArray[np.int64]
    """[classes, sources]: which of its domain's labels the source uses for the class, or NO_LABEL."""

    @property
    def shared_classes(self) -> bool:
        """A multiclass task whose sources all have its classes has one weight vector, not one a class."""
        return len(self.sources.outputs) < len(self.label_indices)


def splits_by_label(spec: Public) -> bool:
    label_columns = ["labels", *([spec.labels] if isinstance(spec.labels, str) else [])]
    return spec.split_by is not None and folded(spec.split_by) in map(folded, label_columns)


def label_sources(
    sets: Mapping[str, tuple[Public, Labelled]], classes: tuple[str, ...], *, exclusive: bool
) -> LabelSources:
    names: list[str] = []
    domain_of: list[int] = []
    by_source: list[list[int]] = []
    domains: list[Labelled] = []
    for set_name, (spec, records) in sets.items():
        for domain_name, domain in _domains(set_name, spec, records):
            for name, labels in _sources(domain_name, spec, domain, classes):
                names.append(name)
                domain_of.append(len(domains))
                by_source.append(labels)
            domains.append(domain)
            if len(names) > MAX_SOURCES:
                raise InputError(f"public.{set_name}: there are more than {MAX_SOURCES:,} sources")

    label_indices = np.array(by_source, dtype=np.int64).reshape(-1, len(classes)).T
    offered = label_indices != NO_LABEL
    namesakes = offered.copy()
    for target, source in np.argwhere(offered):
        label = domains[domain_of[source]].label_names[label_indices[target, source]]
        namesakes[target, source] = label == classes[target]
    outputs = classes
    if not sets or (exclusive and all(_has_only(classes, *one) for one in sets.values())):
        outputs, offered = (SINGLE_OUTPUT,), np.ones((1, len(names)), dtype=np.bool_)
        namesakes = offered
    elif uncovered := [name for name, row in zip(classes, offered, strict=True) if not row.any()]:
        raise InputError(
            f"public: no source has the class {uncovered[0]!r}; give a set `split_by: labels`, so that its "
            "other labels can stand in, or an alias"
        )
    sizes = np.array([len(domain) for domain in domains], dtype=np.int64)
    sources = Sources(outputs, tuple(names), offered, namesakes, np.array(domain_of, dtype=np.int64), sizes)
    return LabelSources(sources, domains, label_indices)


def _domains(name: str, spec: Public, records: Labelled) -> Iterator[tuple[str, Labelled]]:
    column = CLUSTER if CLUSTER in records.attributes else None if splits_by_label(spec) else spec.split_by
    if column is None:
        yield name, records
        return
    written = records.attributes[column]
    groups: dict[str, list[int]] = {}
    for row, value in enumerate(written):
        groups.setdefault(folded(value), []).append(row)
    for _, rows in sorted(groups.items()):
        yield f"{name}/{written[rows[0]] or '(empty)'}", records.select(np.array(rows))


def _sources(
    name: str, spec: Public, domain: Labelled, classes: tuple[str, ...]
) -> Iterator[tuple[str, list[int]]]:
    """A label stands in for every class. A whole domain covers the classes that it has by name."""
    labels = domain.label_names
    if not labels:
        raise InputError(f"public.{name}: no row has a label")
    if splits_by_label(spec):
        for index, label in enumerate(labels):
            yield f"{name}/{label}", [index] * len(classes)
    elif set(labels) & set(classes):
        yield name, [labels.index(label) if label in labels else NO_LABEL for label in classes]
    elif len(labels) == 1:
        yield name, [0] * len(classes)
    else:
        raise InputError(
            f"public.{name}: none of its labels ({', '.join(labels[:5])}, ...) is in private.classes; "
            "give it `split_by: labels` to make each label a source, or `aliases`"
        )


def _has_only(classes: tuple[str, ...], spec: Public, records: Labelled) -> bool:
    single = bool(((records.labels == POSITIVE).sum(axis=1) <= 1).all())
    return single and not splits_by_label(spec) and set(records.label_names) <= set(classes)
