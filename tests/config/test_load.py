import math
import re
import subprocess
import sys
from pathlib import Path

import pytest

from mixmin.config import Config, load_config
from mixmin.config.data import Private, Public
from mixmin.config.document import as_typed, parse_yaml
from mixmin.errors import InputError

CLEAN = """\
task: multilabel
output: runs/a
private:
  name: 007
  path: data/private.csv
  classes: [Mass, No, Œdème]
  where: {site: 007}
public:
  near: {path: near.parquet}
  far: {path: someone/set}
privacy:
  epsilon: 1
  delta: 1e-5
model:
  name: resnet9
  args: {width: 8, rate: 1e-1, bias: false, tag: "7"}
"""


@pytest.fixture
def load(tmp_path):
    def load(content=CLEAN, **overrides):
        file = tmp_path / "run.yaml"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(file, overrides)

    return load


def test_values_keep_their_sense(load):
    config = load()
    assert (config.private.name, config.private.where) == ("007", {"site": ("007",)})
    assert config.private.classes == ("Mass", "No", "Œdème")
    assert config.privacy.delta == 1e-5
    assert config.model.args == {"width": 8, "rate": 0.1, "bias": False, "tag": "7"}


FORMS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "no-break spaces": CLEAN.replace("  ", "\N{NO-BREAK SPACE}" * 2),
    "backslashes": CLEAN.replace("data/private", "data\\private"),
    "empty section": CLEAN + "finetune:\n  # steps: 5\n",
    "merge": CLEAN.replace("  epsilon: 1\n", "  <<: {epsilon: 1, delta: 0.5}\n"),
    "merge of several": CLEAN.replace("  epsilon: 1\n", "  <<: [{epsilon: 1}, {epsilon: 2}]\n"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_file(load, form):
    assert load(FORMS[form]) == load()


def test_paths_start_from_the_file_and_those_of_overrides_from_here(load, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    config = load(**{"public.near.path": "other.csv", "privacy.ledger": "~/ledger.db"})
    assert (config.output, config.private.path) == (tmp_path / "runs/a", str(tmp_path / "data/private.csv"))
    assert config.public["near"].path == str(tmp_path / "here/other.csv")
    assert config.privacy.ledger.is_absolute()
    assert "~" not in str(config.privacy.ledger)


def test_a_hub_id_is_no_path_unless_its_owner_is_a_folder(load, tmp_path):
    assert load().public["far"].path == "someone/set"
    (tmp_path / "someone").mkdir()
    assert load().public["far"].path == str(tmp_path / "someone/set")


@pytest.mark.parametrize("description", ["config.json", "mixmin.json"])
def test_a_model_is_a_folder_if_one_of_that_name_describes_it(load, tmp_path, monkeypatch, description):
    monkeypatch.chdir(tmp_path)
    assert load(**{"model.name": "runs/model"}).model.name == "runs/model"
    (tmp_path / "runs/model").mkdir(parents=True)
    (tmp_path / "runs/model" / description).write_text("{}")
    assert load(**{"model.name": "runs/model"}).model.name == str(tmp_path / "runs/model")


def test_overrides_beat_the_file_and_keep_their_siblings(load):
    config = load(**{"privacy.epsilon": "inf", "public.near.max_tokens": 5, "pretrain.steps": "7"})
    assert (config.privacy.epsilon, config.privacy.delta, config.pretrain.steps) == (math.inf, 1e-5, 7)
    assert [spec.max_tokens for spec in config.public.values()] == [5, None]


@pytest.mark.parametrize(
    ("key", "value", "complaint"),
    [
        ("privacy.epsilom", 1, "unknown key; did you mean 'epsilon'"),
        ("public.near.split-by", "a", "unknown key; did you mean 'split_by'"),
        ("privacy.epsilon", "nan", "must be 0, a number above that, or inf"),
        ("privacy.epsilon", -1, "must be 0, a number above that, or inf"),
        ("privacy.delta", math.nan, "must be"),
        ("privacy.delta", 1, "must be less than 1"),
        ("finetune.clip_norm", "inf", "must be a finite number"),
        ("finetune.sample_rate", 1.5, "must be less than or equal to 1"),
        ("finetune.steps", "2.5", "must be a valid integer"),
        ("private.preset", "nihh", "must be 'nih'"),
        ("private.classes", ["a", "A"], "'a' is listed twice"),
        ("private.test", {}, "give either path or where"),
        ("model.args", {"rate": math.nan}, "must hold finite numbers"),
        ("privacy", "high", "must hold keys and values"),
    ],
)
def test_a_mistake_is_one_line_that_names_its_key(load, key, value, complaint):
    with pytest.raises(InputError) as raised:
        load(**{key: value})
    assert str(raised.value).startswith(f"{key}: {complaint}")
    assert "\n" not in str(raised.value)


def test_a_misspelt_key_is_not_also_called_missing(load):
    with pytest.raises(InputError, match=r"^privacy\.delte: unknown key; did you mean 'delta'\?$"):
        load(CLEAN.replace("delta", "delte"))


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))
FAULTS = {
    "line 17: task is given twice": CLEAN + "task: binary\n",
    "privacy.delta: is required": CLEAN.replace("  delta: 1e-5\n", ""),
    "line 12: not valid YAML": CLEAN.replace("  epsilon", "\tepsilon"),
    "must hold keys and values": "",
    "20 levels": "a: " + "[" * 5000 + "]" * 5000,
    "or 20 levels": "a: &a [*a]",
    "more than 200,000 values": LAUGHS,
    "larger than the 4,000,000 bytes": CLEAN + "#" * 4_000_000,
    "task: must be": CLEAN.replace("multilabel", "!!python/object/apply:os.getcwd []"),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_faulty_file_is_refused(load, cause):
    with pytest.raises(InputError, match=cause):
        load(FAULTS[cause])


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"cannot read the config .*lost\.yaml"):
        load_config(tmp_path / "lost.yaml")


def test_a_resolved_config_loads_as_itself(load):
    config = load(**{"private.preset": "chexpert"})
    assert Config.model_validate(config.model_dump(mode="json")) == config


def test_loading_imports_nothing_slow():
    code = "import sys, mixmin.config; print(sorted({'torch', 'numpy', 'pyarrow'} & set(sys.modules)))"
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
        == "[]\n"
    )


EXAMPLES = re.findall(
    r"```yaml\n(.*?)```", (Path(__file__).parents[2] / "docs/data.md").read_text(), re.DOTALL
)


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_the_examples_about_data_are_valid(example):
    sections = parse_yaml(example, "docs/data.md")
    assert Private.model_validate(sections.pop("private")).unit
    assert all(Public.model_validate(keys).path for keys in sections.pop("public", {}).values())
    assert not sections


@pytest.mark.parametrize("typed", ["0.01", "null", '"16"', '{"width": 16, "name": "7", "sizes": [1, a b]}'])
def test_a_value_is_written_as_it_was_typed(typed):
    assert as_typed(parse_yaml(typed, "here")) == typed
