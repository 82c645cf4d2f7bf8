"""The keys that say where data is and how to read it."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from mixmin.config.in_memory import PathOrTable
from mixmin.config.names import DESCRIPTION
from mixmin.config.presets import PRESET_KEYS, preset_classes
from mixmin.config.section import Count, Edges, Filter, Names, Range, Section, Text
from mixmin.config.values import as_list, require_distinct

MAX_COLUMNS, MAX_CLASSES = 1000, 10_000


class Series(Section):
    record: Text
    """The column that says which rows make one record, such as a stay's id."""
    time: Text
    """The column with each row's time: a number or a date."""
    until: float | None = None
    """Rows after this time give only the label, so that the future stays out of the inputs."""
    constant: Names = ()
    """The inputs that do not change over time, such as age, and so need no summaries."""


class Data(Section):
    path: PathOrTable
    """A file, a glob, a folder or a Hub id. From Python, also a DataFrame, a `datasets.Dataset` or a dict
    of arrays."""
    preset: Literal["nih", "chexpert", "mimic_cxr", "medmnist", "mail"] | None = None
    """A known layout, which fills in other keys: `nih`, `chexpert`, `mimic_cxr`, `medmnist` or `mail`."""
    input: Text | None = None
    """The column with the text, the image, the array or its file name. Left out, `image`, `text` or
    `message`, or `x`."""
    prompt: Text | Names | None = None
    """Under `causal_lm`, the column with the question that `input` answers, or several that are joined:
    `[instruction, input]`. The loss is on the answer."""
    chat: bool = False
    """`input` holds lists of messages, each with a `role` and a `content`. `input: messages` implies it."""
    labels: Text | Names | None = None
    """A column of label names joined by `|`, a list of 0/1 columns, or for regression a column of numbers.
    Left out, `labels` or `label`."""
    duration: Text | None = None
    """Under `survival`, the column with the length of the follow-up."""
    event: Text | None = None
    """Under `survival`, the column that is 1 if the follow-up ended in the event, and 0 if it was
    censored."""
    series: Series | None = None
    """A table of rows over time. Each input becomes its last, mean, lowest and highest value."""
    unit: Text | None = None
    """The column that says whose record this is, or mail's `sender` or `mailbox`. `null` says that each
    record is a unit, as does leaving it out of data that has no column for a person."""
    where: Filter = Field(default={})
    """Keep only the rows that have one of these values in each of these columns: `{view: [PA, AP]}`."""
    aliases: dict[Text, Text] = Field(default={})
    """Other names for labels, from the file's name to yours: `{PNEUMONIA: Pneumonia}`. In a public table,
    also for columns and categories."""
    uncertain: Literal["unknown", "negative", "positive"] = "unknown"
    """What -1 means in a 0/1 column. Unknown labels are masked."""
    blank: Literal["unknown", "negative"] | None = None
    """What an empty label cell means. Left out, unknown; an empty list of names is all negative, unless
    multiclass."""
    decimal: Literal[".", ","] = "."
    """The decimal mark in a table's inputs, and in the labels of a regression."""
    image_root: Path | None = None
    """The folder that image file names start from. Left out, the table's folder."""
    dicom_tag: Text | None = None
    """Find DICOM files under `image_root` by this tag, such as `AccessionNumber`. `input` holds its value."""
    sheet: Text | None = None
    """The sheet of an Excel workbook. Left out, the one that has the columns."""
    sent_only: bool = False
    """Of mail, read only the folders of sent messages. Left out, true where `private.unit` is `mailbox`."""
    skip_unreadable: bool = False
    """Leave out, with a warning, an image that is missing or damaged and a message without a sender."""
    hub_split: Text = "train"
    """The split of a Hub data set."""
    hub_config: Text | None = None
    """The configuration (subset) of a Hub data set."""
    hub_revision: Text | None = None
    """The commit or tag of a Hub data set."""

    @property
    def prompts(self) -> tuple[str, ...]:
        return (self.prompt,) if isinstance(self.prompt, str) else self.prompt or ()

    @property
    def holds_chats(self) -> bool:
        """Declared, and never read off the data, since the export says whether it answers or continues."""
        return bool(self.prompt) or self.chat or (self.input or "").strip().casefold() == "messages"

    @model_validator(mode="before")
    @classmethod
    def _fill_in_preset(cls, keys: Any) -> Any:
        if not isinstance(keys, dict):
            return keys
        preset = PRESET_KEYS.get(str(keys.get("preset")), {})
        return keys | {name: value for name, value in preset.items() if keys.get(name) is None}


class FixedTest(Section):
    path: PathOrTable | None = None
    """A test set of your own, with the columns of the private data. It replaces `split.test`."""
    where: Filter = Field(default={})
    """The rows of the private data that are the test set: `{split: test}`. It replaces `split.test`."""

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if (self.path is None) == (not self.where):
            raise ValueError("give either path or where")
        return self


class TableColumn(Section):
    kind: Literal["number", "category"] | None = None
    """Left out, what the public sets hold, or else what a charged step finds. Codes that look like numbers
    need `category`."""
    range: Range | None = None
    """A number's lowest and highest value. Left out, the public sets', or else one that is charged for."""
    categories: Names = ()
    """The categories; any other counts as none of them. Left out, those of the public sets, or else
    those that a charged step finds many units to share."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.range or self.kind == "number") and (self.categories or self.kind == "category"):
            raise ValueError("a column is a number, with a range, or has categories, and not both")
        return self


class Private(Data):
    name: Text
    """How the ledger knows this data set. Keep it when the file moves or is corrected."""
    columns: dict[Text, TableColumn | None] = Field(default={})
    """A table's inputs, or those beside an image or a text: their names, or by name what is declared of each:
    `{age: {range: [0, 100]}, ward: {categories: [MICU, SICU]}, HR: null}`."""
    unit_name: Text | None = None
    """What the card and the pages call one unit, such as `patient`. Left out, it follows from `unit`."""
    dictionary: Path | None = None
    """A codebook with the columns' kinds, ranges and categories: REDCap's, or a table with the columns
    `name`, `kind`, `min`, `max` and `categories`. It is taken as public."""
    horizons: Edges | None = None
    """Under `survival`, the times at which risks are wanted, in the unit of `duration`: `[365, 1825]`."""
    classes: Names = ()
    """The classes to predict: declared, never read off the data. A binary task names its positive class."""
    label_range: Range | None = None
    """The lowest and highest label of a regression; others are cut to it. Left out, the public sets'."""
    num_units: Count | None = None
    """A rough, public count of the units outside a fixed test set. Left out, a noisy count is charged."""
    test: FixedTest | None = None
    """A fixed test set, which must share no unit with the rest."""
    exclude: Path | None = None
    """A file with the ids of withdrawn units, one a line. They are left out before the split."""

    @model_validator(mode="after")
    def _excluding_needs_ids(self) -> Self:
        if self.exclude and not self.unit:
            raise ValueError("exclude lists unit ids, so it needs unit")
        return self

    @field_validator("classes")
    @classmethod
    def _not_too_many(cls, classes: tuple[str, ...]) -> tuple[str, ...]:
        if len(classes) > MAX_CLASSES:
            raise ValueError(f"there may be no more than {MAX_CLASSES:,}")
        return classes

    @field_validator("columns", mode="before")
    @classmethod
    def _columns_by_name(cls, columns: Any) -> Any:
        columns = as_list(columns)
        if isinstance(columns, list | tuple):
            entries = (one.items() if isinstance(one, dict) else [(str(one), None)] for one in columns)
            pairs = [pair for entry in entries for pair in entry]
        elif isinstance(columns, dict):
            pairs = list(columns.items())
        else:
            return columns
        if len(pairs) > MAX_COLUMNS:
            raise ValueError(f"there may be no more than {MAX_COLUMNS:,}")
        require_distinct(
            tuple(" ".join(str(name).replace("____", " -").replace("_", " ").split()) for name, _ in pairs)
        )
        return dict(pairs)

    @field_validator("columns")
    @classmethod
    def _nothing_declared_is_none(
        cls, columns: dict[str, TableColumn | None]
    ) -> dict[str, TableColumn | None]:
        """A fingerprint would pass over an empty section."""
        return {name: None if own == TableColumn() else own for name, own in columns.items()}

    @model_validator(mode="before")
    @classmethod
    def _declare_preset_classes(cls, keys: Any) -> Any:
        if not isinstance(keys, dict) or keys.get("classes") or not keys.get("preset"):
            return keys
        aliases = keys["aliases"] if isinstance(keys.get("aliases"), dict) else {}
        classes = preset_classes(str(keys["preset"]), str(keys.get("path")))
        return keys | {"classes": list(dict.fromkeys(str(aliases.get(name, name)) for name in classes))}


class Public(Data):
    split_by: Text | None = None
    """`labels` makes each label a source, and a column each of its values. Left out, the set is one."""
    classes: Names = ()
    """The labels to use, after aliases. Left out, all that occur."""
    columns: Names = ()
    """Those of `private.columns` to take from this set. Left out, all that it has."""
    max_tokens: Count | None = None
    """Stop reading a text set after this many tokens. A Hub set is streamed, so no more is downloaded."""
    model: Text | None = None
    """In place of `path`: a public classifier or a release of mixmin's, as a folder or a Hub name. It is a
    source and its own proxy, and takes no other key but `aliases`."""


class PublicModel(Section):
    """An entry of `public` that names a model."""

    model: Text
    aliases: dict[Text, Text] = Field(default={})

    @field_validator("model")
    @classmethod
    def _in_its_release(cls, name: str) -> str:
        inside = (Path(name, part, "model") for part in (".", "release") if Path(name).is_absolute())
        return str(next((folder for folder in inside if (folder / DESCRIPTION).exists()), name))
