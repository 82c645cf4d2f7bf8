"""A released model of a table, run with numpy alone: `load(folder).predict(rows)`.

This file is released with the model, beside values.py, and imports nothing of mixmin. Only a network of the
user's own needs torch.
"""

from __future__ import annotations

import json
import runpy
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

TREE_DEPTH = 5
MISSING = 1.5
"""The flag of a missing value. Whether something was measured often says more than one ramp of it."""
NO_NUMBER = -2e30
"""What the trees take for a missing number."""
_FAR, _FEWEST_TO_TELL = 10.0, 20
_ENTRIES_AT_ONCE = 2**17

Array = NDArray[Any]
Column = Mapping[str, Any]
"""`name`; `ramps` for a number; or `categories`, of which the first `flags` have a feature of their own. It
is `found` if a private mechanism told what it holds."""


def activate(outputs: Array, description: Mapping[str, Any]) -> Array:
    """From a model's outputs to its predictions."""
    outputs, task = outputs.astype(np.float64), description["task"]
    if task == "regression":
        label = description["label"]
        return np.asarray((label["centre"] + label["scale"] * outputs).clip(label["low"], label["high"]))
    if task == "survival":
        baseline = description["baseline"]
        hazards = np.interp(description["horizons"], baseline["times"], baseline["cumulative"])
        return np.asarray(-np.expm1(-np.exp(outputs.clip(max=50)) * hazards))
    if task == "multiclass":
        odds = np.exp(outputs - outputs.max(axis=1, keepdims=True))
        return np.asarray(odds / odds.sum(axis=1, keepdims=True))
    return np.asarray(np.exp(-np.logaddexp(0, -outputs)))


def recoding(given: Sequence[Column], wanted: Sequence[Column]) -> tuple[Array, Array, Array]:
    """For each wanted column its place among the given ones, or -1, and where its new codes start, or 0."""
    at, offsets, codes = {column["name"]: place for place, column in enumerate(given)}, [], [np.inf]
    places = [at.get(column["name"], -1) for column in wanted]
    for index, column in enumerate(wanted):
        theirs = given[places[index]].get("categories") if places[index] >= 0 else None
        own = {name: float(code) for code, name in enumerate(column.get("categories", ()))}
        places[index] = -1 if own and not theirs else places[index]
        offsets.append(len(codes) if own and theirs else 0)
        codes += [own.get(name, np.inf) for name in theirs] if own and theirs else []
    return np.array(places), np.array(offsets), np.array(codes, dtype=np.float32)


def layout(columns: Sequence[Column]) -> tuple[Array, Array, Array]:
    """The column of each ramp, the column of each category's flag, and that category."""
    ramps, flags = ([column.get(key, 0) for column in columns] for key in ("ramps", "flags"))
    places = np.arange(len(columns))
    return places.repeat(ramps), places.repeat(flags), np.concatenate([np.arange(count) for count in flags])


class Misfit(NamedTuple):
    text: str
    is_whole_column: bool


def misfits(columns: Sequence[Column], lows: Array, highs: Array, cells: Array) -> Iterator[Misfit]:
    """Values that the model does not know, or that lie far from all that it does."""
    ramps = layout(columns)[0]
    for at, (column, own) in enumerate(zip(columns, np.ascontiguousarray(cells.T), strict=True)):
        name, filled, unknown = column["name"], int((own == own).sum()), int(np.isinf(own).sum())
        low, high = (lows[ramps == at].min(), highs[ramps == at].max()) if column.get("ramps") else (0, 0)
        if unknown and (low < high or "categories" in column):
            text = f"column {name!r}: {unknown:,} of its {filled:,} values are none that the model knows"
            yield Misfit(text, unknown == filled)
        if low < high and len(own := own[np.isfinite(own)]):
            far = int(((own < low - _FAR * (high - low)) | (own > high + _FAR * (high - low))).sum())
            is_aside = len(own) >= _FEWEST_TO_TELL and (own.max() < low or own.min() > high)
            if far or is_aside:
                count = len(own) if is_aside else far
                text = f"column {name!r}: {count:,} of its {filled:,} values lie far outside"
                yield Misfit(f"{text} {low:.4g} to {high:.4g}; are they in another unit?", bool(is_aside))


class _Curves:
    """An encoding of some columns, and what public rows say of them."""

    def __init__(self, columns: Sequence[Column], weights: Mapping[str, Array], prefix: str = "") -> None:
        self.own = {
            name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)
        }
        self._ramps, self._flags, self._flagged = layout(columns)
        sizes = {at: len(column["categories"]) for at, column in enumerate(columns) if "categories" in column}
        self._categories, self._offsets = [*sizes], np.cumsum([1, *sizes.values()])[:-1]
        self._has_start = any(self.own[f"start.{name}"].any() for name in ("slopes", "effects", "num_trees"))

    def __call__(self, cells: Array) -> tuple[Array, Array]:
        """From [columns, rows] to the features and the start's outputs, each with the rows last."""
        lows, highs, means = (self.own[f"encoding.{name}"][:, None] for name in ("lows", "highs", "means"))
        numbers, codes, widths = cells[self._ramps], cells[self._flags], highs - lows
        ramps = ((numbers - lows) / np.where(widths > 0, widths, 1)).clip(0, 1)
        parts = [ramps, np.float32(MISSING) * np.isnan(cells), codes == self._flagged[:, None]]
        unknown = np.concatenate([~np.isfinite(numbers) | (widths <= 0), np.isinf(cells), np.isinf(codes)])
        features = np.concatenate(parts, dtype=np.float32) - means
        features[unknown] = 0
        outputs = self.own["start.bias"] + np.zeros((cells.shape[1], 1), np.float32)
        return features, (outputs + self._start(cells, features) if self._has_start else outputs).T

    def _start(self, cells: Array, features: Array) -> Array:
        slopes, effects, codes = self.own["start.slopes"], self.own["start.effects"], cells[self._categories]
        own = effects[np.where(np.isfinite(codes), codes + self._offsets[:, None], 0).astype(np.intp)]
        outputs = features[: len(slopes)].T @ slopes + own.sum(axis=0)
        ordered, rows = np.where(np.isfinite(cells), cells, np.float32(NO_NUMBER)), np.arange(cells.shape[1])
        ordered[self._categories] = own[:, :, 0]
        for tree in range(int(self.own["start.num_trees"])):
            splits, thresholds = self.own["start.splits"][tree], self.own["start.thresholds"][tree]
            nodes = np.ones(len(rows), dtype=np.intp)
            for _ in range(TREE_DEPTH):
                nodes = 2 * nodes + (ordered[splits[nodes], rows] > thresholds[nodes])
            outputs += self.own["start.leaves"][tree, nodes - 2**TREE_DEPTH]
        return np.asarray(outputs)


class Loaded:
    """`values` holds the functions of values.py. `factory` builds a network of the user's own."""

    def __init__(
        self,
        description: Mapping[str, Any],
        weights: Mapping[str, Array],
        values: Mapping[str, Any],
        factory: Callable[..., Any] | None = None,
    ) -> None:
        self.description, self.columns, self._values = description, description["columns"], values
        self._curves, self._weights = _Curves(self.columns, weights), weights
        self._members = [
            (recoding(self.columns, one["columns"]), _Curves(one["columns"], weights, f"members.{at}."))
            for at, one in enumerate(description.get("members", ()))
        ]
        self._network = self._built_in if factory is None else self._of_factory(factory)

    def predict(self, rows: Any, decimal: str | None = None) -> list[list[float]]:
        """For each row the classes' probabilities, a regression's one number, or the risks at the horizons.

        `rows` is a DataFrame, or dicts as `csv.DictReader` gives them. A model of a series gives one
        prediction for each record, in the order in which they first occur.
        """
        predictions: list[list[float]] = activate(self.logits(rows, decimal), self.description).tolist()
        return predictions

    def logits(self, rows: Any, decimal: str | None = None) -> Array:
        cells = self._cells(rows, decimal or self.description["decimal"])
        for misfit in self.misfits(cells):
            warnings.warn(misfit.text, stacklevel=3)
        return self.outputs(cells)

    def misfits(self, cells: Array) -> Iterator[Misfit]:
        return misfits(self.columns, self._weights["encoding.lows"], self._weights["encoding.highs"], cells)

    def outputs(self, cells: Array) -> Array:
        size = max(_ENTRIES_AT_ONCE // len(self._weights["encoding.means"]), 64)
        starts = range(0, max(len(cells), 1), size)
        return np.concatenate([self._outputs(np.ascontiguousarray(cells[at : at + size].T)) for at in starts])

    def _outputs(self, cells: Array) -> Array:
        features, known = self._curves(cells)
        for (places, offsets, codes), member in self._members:
            own = np.where(places[:, None] >= 0, cells[places], np.float32(np.inf))
            is_code = (offsets[:, None] > 0) & np.isfinite(own)
            own = np.where(is_code, codes[np.where(is_code, own + offsets[:, None], 0).astype(np.intp)], own)
            known = known + member.own["weight"] @ np.concatenate(member(own)) + member.own["bias"][:, None]
        return self._network(np.concatenate([features, known]).T)

    def _built_in(self, features: Array) -> Array:
        def layer(name: str, inputs: Array) -> Array:
            return np.asarray(inputs @ self._weights[f"{name}.weight"].T + self._weights[f"{name}.bias"])

        if self.description["factory"] == "additive":
            return layer("network", features)
        return layer("network.2", layer("network.0", features).clip(min=0))

    def _of_factory(self, factory: Callable[..., Any]) -> Callable[[Array], Array]:
        import torch

        count = len(self.description["classes"])
        size = len(self._weights["encoding.means"]) + count
        network = factory(num_features=size, num_classes=count, **self.description["args"]).eval()
        network(torch.zeros(1, size))  # Lazy layers learn their sizes.
        own = {name[8:]: torch.tensor(one) for name, one in self._weights.items() if name[:8] == "network."}
        # Tensors that layers share are saved under one of their names.
        state, (missing, unused) = network.state_dict(), network.load_state_dict(own, strict=False)
        if unused or {state[name].data_ptr() for name in missing} - {state[name].data_ptr() for name in own}:
            raise ValueError(f"the network does not fit the weights: {[*missing, *unused]}")
        return lambda features: np.asarray(network(torch.tensor(features)).detach().float())

    def _cells(self, rows: Any, decimal: str) -> Array:
        if hasattr(rows, "to_dict") or hasattr(rows, "to_pylist"):
            rows = (
                getattr(rows, "to_dicts", None)
                or getattr(rows, "to_pylist", None)
                or partial(rows.to_dict, "records")
            )
            rows = rows()
        series, values = self.description.get("series"), self._values
        sources = [values["summary_of"](one["name"]) if series else (one["name"], "") for one in self.columns]
        wanted = [*(name for name, _ in sources), *([series["time"], series["record"]] if series else [])]
        named = cache(partial(values["columns_named"], wanted))
        table = [[row[name] for name in named(tuple(row))] for row in rows]
        coders = [values["coder"](column, decimal) for column in self.columns]
        cells = np.array([[code(cell) for code, cell in zip(coders, row, strict=False)] for row in table])
        if series and table:
            ids: dict[object, int] = {}
            records = np.array([ids.setdefault(row[-1], len(ids)) for row in table])
            times = np.array([values["read_number"](row[-2], decimal) for row in table])
            times[times > (np.inf if series["until"] is None else series["until"])] = np.nan
            summaries = []
            for at, (_, kind) in enumerate(sources):
                written = [row[at] for row in table]
                numbers = np.array([*map(values["coder"]({"found": True}, decimal), written)])
                own = values["summary_rows"](records, times, numbers, len(ids), written)[kind]
                summaries.append(np.append(cells[:, at], np.nan)[own] if kind == "last" else own)
            cells = np.stack(summaries, axis=1)
        return cells.astype(np.float32).reshape(-1, len(self.columns))


def read_weights(content: bytes) -> dict[str, Array]:
    """Of a safetensors file: the length of a header in JSON, that header, and the arrays."""
    start = 8 + int.from_bytes(content[:8], "little")
    header = {name: own for name, own in json.loads(content[8:start]).items() if name != "__metadata__"}
    kinds = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "I64": "<i8", "I32": "<i4", "U8": "u1", "BOOL": "?"}
    return {
        name: np.frombuffer(content[start + first : start + last], kinds[own["dtype"]]).reshape(own["shape"])
        for name, own in header.items()
        for first, last in [own["data_offsets"]]
    }


def load(folder: str | Path, network: Any = None) -> Loaded:
    """`network` is for a model that was a module in memory, and whose code is therefore not here."""
    files, factory = Path(folder), None
    described = json.loads((files / "mixmin.json").read_bytes())
    if network is not None:
        factory = lambda **_: network  # noqa: E731
    elif not described["built_in"]:
        factory = runpy.run_path(str(files / "model.py"))[described["factory"]]
    weights = read_weights((files / "model.safetensors").read_bytes())
    return Loaded(described, weights, runpy.run_path(str(files / "values.py")), factory)
