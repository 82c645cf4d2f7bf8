import pytest

from mixmin.config import Config, load_config
from mixmin.config.sections import Finetune
from mixmin.errors import InputError
from mixmin.privacy.plan import run_epsilon
from mixmin.privacy.trade_off import trade_off
from mixmin.runs.planning import plan_of, with_derived_epsilon

FILE = """\
task: binary
output: run
private: {{name: a, path: private.csv, classes: [Mass]}}
public: {{near: {{path: near.csv}}}}
privacy: {{{budget}, delta: 1e-5}}
model: {{name: resnet9}}
finetune: {{sample_rate: 1, steps: 20}}
"""


@pytest.fixture
def load(tmp_path):
    def loaded(budget="attack_accuracy: 0.6", **overrides):
        (tmp_path / "run.yaml").write_text(FILE.format(budget=budget))
        return load_config(
            tmp_path / "run.yaml", {key.replace("__", "."): own for key, own in overrides.items()}
        )

    return loaded


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"finetune__sample_rate": 0.25},
        {"finetune__sample_rate": 0.1, "privacy__composition": "sequential", "finetune__refit_share": 0.2},
        {"finetune__sample_rate": 0.05, "mixture__method": "uniform", "evaluation__release": True},
    ],
)
def test_the_best_attack_is_just_below_what_was_asked_for(load, settings):
    config = with_derived_epsilon(load(split__weights=0.2, **settings))
    queries = plan_of(config).queries
    assert trade_off(queries).accuracy <= 0.6
    assert trade_off([query for query in queries if query.partition != "test"]).accuracy > 0.598
    assert 0.99 < run_epsilon(queries, 1e-5) / config.privacy.epsilon <= 1


def test_an_override_of_one_budget_replaces_the_other(load):
    assert load(privacy__epsilon=3) == load("epsilon: 3")
    assert load("epsilon: 3", privacy__attack_accuracy=0.6) == load()
    assert load("epsilon: 3", privacy__attack_accuracy=None).privacy.epsilon == 3


def test_dumps_and_copies_keep_the_budget_that_was_given(load):
    config = load(mixture__method="uniform")
    for dumped in (config.model_dump(), config.model_dump(exclude_unset=True, mode="json")):
        assert "epsilon" not in dumped["privacy"]
        assert Config.model_validate(dumped).privacy == config.privacy
    assert config.model_copy() == config

    by_epsilon = config.privacy.model_copy(update={"epsilon": 3.0})
    assert by_epsilon == load("epsilon: 3").privacy
    assert by_epsilon.model_copy(update={"attack_accuracy": 0.6}) == config.privacy

    sampled = config.model_copy(update={"finetune": Finetune(sample_rate=0.05, steps=20)})
    assert Config(**dict(sampled) | {"finetune": config.finetune}) == config
    assert with_derived_epsilon(sampled).privacy.epsilon > 1.2 * config.privacy.epsilon
    assert sampled.model_copy(update={"finetune": config.finetune}) == config


@pytest.mark.parametrize(
    ("budget", "message"),
    [
        ("attack_accuracy: 0.6, epsilon: 1", "not both"),
        ("attack_accuracy: null", "privacy.epsilon: is required"),
        ("attack_accuracy: 60", "attack_accuracy: must be less than 1"),
        ("attack_accuracy: 0.5", "attack_accuracy: must be greater than 0.5"),
        ("attack_accuracy: 0.500001", "lower privacy.delta"),
        ("attack_accuracy: 0.99999", "0.99999 .* above 50"),
    ],
)
def test_a_budget_that_cannot_be_met_is_refused(load, budget, message):
    with pytest.raises(InputError, match=message):
        load(budget)
