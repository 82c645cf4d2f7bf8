"""One user, however much they wrote, through the code that the stages run."""

import numpy as np
import pytest
import torch

from mixmin import InputError
from mixmin.mixture import descend
from mixmin.mixture.learner import CLIP_NORM
from mixmin.privacy.accounting import full_batch
from mixmin.privacy.budget import Budget
from mixmin.privacy.keys import SecretKey
from mixmin.privacy.plan import FINETUNE, Query
from mixmin.privacy.split import Interval
from mixmin.runs.run import open_run
from mixmin.training.private import check_job, train_privately
from mixmin.training.steps import Audit
from tests.text.tiny import SECRET, TINY_GPT2, TOPICS, mail, write_lines, write_run
from tests.tiny import configure

KEY, MECHANISM = SecretKey.insecure(0), full_batch(1.0, 1)


@pytest.fixture(scope="module")
def prolific(tmp_path_factory):
    """A config whose user `prolific` wrote 10,000 emails that all pull the same way."""
    path = write_run(tmp_path_factory.mktemp("prolific"), mixture={"rule": "adaptive"})
    many = [{"user": "prolific", "text": f"onion butter garlic {number}"} for number in range(10_000)]
    write_lines(path.parent / "mail.jsonl", [*many[:5000], *mail(20), *many[5000:]])
    return path


def with_and_without(run):
    records = run.private_data.records
    return records, records.select(records.ids != "prolific")


def test_a_user_with_10000_emails_moves_the_weights_update_by_the_clip_norm_at_most(prolific):
    noisy_sums = []
    with open_run(prolific) as run:
        for records in with_and_without(run):
            descend(
                run.task.score(records),
                records.units()[1],
                mechanism=MECHANISM,
                key=KEY,
                num_units=20,
                prior=np.ones((1, len(TOPICS))),
                likelihood=run.task.likelihood,
                observer=lambda step, noisy: noisy_sums.append(noisy.copy()),
            )
    assert np.linalg.norm(noisy_sums[0] - noisy_sums[1]) == pytest.approx(CLIP_NORM, abs=1e-6)


@pytest.mark.parametrize(
    ("method", "windows"), [("full", None), ("full", 10_000), ("lora", 50), ("head", 50)]
)
@pytest.mark.usefixtures("same_noise_whatever_the_sum")
def test_a_user_with_10000_emails_moves_the_models_update_by_the_clip_norm_at_most(prolific, method, windows):
    settings = {"method": method, "clip_norm": 0.001, "max_records_per_unit": windows, "learning_rate": 0.01}
    noisy_sums = []
    with open_run(configure(prolific, finetune=settings)) as run:
        for records in with_and_without(run):
            job, tried = (
                run.task.finetuning(run.task.initial_model(), np.full((1, len(TOPICS)), 1 / len(TOPICS)))
                for _ in range(2)
            )
            assert check_job(tried, run.config, run.ranks, 0).obstacle is None
            train_privately(
                job,
                job.examples(records),
                Budget((Query(FINETUNE, "all", Interval(0, 1), MECHANISM),), KEY, None),
                FINETUNE,
                20,
                run.config,
                run.ranks,
                audit=Audit(lambda step, noisy: noisy_sums.append(noisy)),
            )
    assert float(torch.dist(*noisy_sums)) == pytest.approx(0.001, rel=1e-3)


def test_an_example_holds_its_owners_text_and_no_other(fresh):
    rows = [{"user": topic, "text": words} for _ in range(3) for topic, words in TOPICS.items()]
    write_lines(fresh.parent / "mail.jsonl", rows)
    with open_run(configure(fresh, model__max_length=5, mixture__rule="adaptive")) as run:
        job = run.task.finetuning(run.task.initial_model(), np.full((1, len(TOPICS)), 1 / len(TOPICS)))
        examples = job.examples(run.private_data.records)
        for words, own in zip(TOPICS.values(), examples.by_unit, strict=True):
            for window in examples.load(own, np.empty((len(own), 0)))["tokens"]:
                assert run.task.public.vocabulary.tokenizer.decode(window[window >= 0].tolist()) in words


@torch.no_grad()
def test_a_short_text_is_computed_at_its_own_width_and_keeps_its_loss(fresh):
    rows = [{"user": str(count), "text": "gas " * count} for count in (1, 9, 20)]
    write_lines(fresh.parent / "mail.jsonl", rows)
    with open_run(configure(fresh, model__max_length=64, mixture__rule="adaptive")) as run:
        model, records = run.task.initial_model(), run.private_data.records
        job = run.task.finetuning(model, np.full((1, len(TOPICS)), 1 / len(TOPICS)))
        examples = job.examples(records)
        batches = [examples.load(np.array([row]), np.empty((1, 0))) for row in range(3)]
        losses = [float(job.loss(job.module.eval(), batch)) for batch in batches]
        assert losses == pytest.approx(run.task.apply(model, records)[:, 0] / 63, rel=1e-4)
    assert [batch["tokens"].shape[1] for batch in batches] == [8, 12, 24]


def test_a_planted_secret_is_in_no_file_of_the_release_or_of_the_public_cache(finished):
    files = [
        file
        for folder in ("run/release", "public-cache")
        for file in (finished.parent / folder).rglob("*")
        if file.is_file()
    ]
    assert {"tokenizer.json", "model.safetensors", "weights.json", "tokens.bin"} <= {
        one.name for one in files
    }
    with open_run(finished) as run:
        tokens = run.task.public.vocabulary.tokenizer.encode(f" {SECRET}").ids
    forms = [SECRET.encode(), SECRET.encode("utf-16-le"), np.array(tokens, "<u2").tobytes(), b"user-1"]
    assert not [file for file in files if any(form in file.read_bytes() for form in forms)]
    assert forms[2] in next((finished.parent / "run/private").rglob("tokens.bin")).read_bytes()


def test_the_tokenizer_is_the_same_without_the_secret(finished, fresh, tmp_path):
    with open_run(configure(fresh, compute__cache=tmp_path / "cache")) as run:
        released = run.task.load(finished.parent / "run/release/model").tokenizer
        assert released.get_vocab() == run.task.public.vocabulary.tokenizer.get_vocab()
    assert released.tokenize(SECRET) == list(SECRET)


def test_a_long_record_changes_no_other_records_padding(tmp_path):
    def padded_widths(more_mail):
        with open_run(
            write_run(
                tmp_path,
                more_mail,
                model={"name": "gpt2", "vocab_size": 400, "max_length": 64, "args": TINY_GPT2},
            )
        ) as run:
            windows = run.task._windows(run.private_data.records)
            return run.task._sums(
                windows, lambda batch, _: np.full((len(batch), 1), batch.shape[1]), 1, "", 1000
            )

    assert (padded_widths([{"user": "wordy", "text": "onion " * 200}])[:-1] == padded_widths([])).all()


def test_a_model_that_looks_ahead_is_refused(tmp_path):
    args = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    with (
        open_run(
            write_run(tmp_path, model={"name": "bert", "vocab_size": 400, "max_length": 16, "args": args})
        ) as run,
        pytest.raises(InputError, match="not a causal"),
    ):
        run.task.initial_model()
