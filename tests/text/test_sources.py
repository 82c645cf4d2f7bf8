import json
import shutil

import numpy as np
import pytest

from mixmin.errors import InputError
from mixmin.pretrain import pretrain
from mixmin.runs.run import open_run
from mixmin.tasks.modalities.text import clusters
from tests.text.tiny import PRIVATE_TOPIC, TOPICS, mail, write_lines
from tests.tiny import configure


def test_clusters_are_described_and_summed_by_set(finished):
    released = json.loads((finished.parent / "run/release/weights.json").read_text())
    weights, described = released["weights"]["all"], released["clusters"]
    assert list(described) == list(weights)
    for cluster in described.values():
        topic, share = next(iter(cluster["sets"].items()))
        assert share > 0.95
        assert set(cluster["words"][:5]) <= set(TOPICS[topic].split())
    for topic, total in released["by_set"].items():
        parts = [weights[name] * cluster["sets"].get(topic, 0) for name, cluster in described.items()]
        assert total == pytest.approx(sum(parts), abs=1e-3)
    assert max(released["by_set"], key=released["by_set"].get) == PRIVATE_TOPIC


def test_a_machine_with_only_the_public_text_pretrains_the_same_backbone(finished, tmp_path):
    for name in ("run.yaml", *(f"{topic}.jsonl" for topic in TOPICS)):
        shutil.copy(finished.parent / name, tmp_path)
    (tmp_path / "run/release").mkdir(parents=True)
    shutil.copy(finished.parent / "run/release/weights.json", tmp_path / "run/release")
    with pytest.raises(InputError, match="there is no source 'cluster"):
        pretrain(configure(tmp_path / "run.yaml", mixture__clusters=4))
    backbone = pretrain(tmp_path / "run.yaml")
    for file in (finished.parent / "run/release/backbone").iterdir():
        assert file.read_bytes() == (backbone / file.name).read_bytes()


def test_the_similarities_of_clustering_are_exact():
    rng = np.random.default_rng(0)
    counts = clusters.token_counts(rng.zipf(1.2, (300, 512)) % 5000, 5000)
    vectors = clusters._vectors(counts, rng.integers(16, 200, 5000).astype(float))
    centres = clusters._unit_columns(vectors[:20])
    assert np.array_equal(vectors @ centres, vectors.astype(np.int64) @ centres.astype(np.int64))


@pytest.mark.parametrize("chunk_size", [5, 16, 40])
def test_clusters_share_out_the_public_tokens(fresh, chunk_size):
    with open_run(configure(fresh, mixture={"clusters": 5, "chunk_size": chunk_size})) as run:
        sets, domains = run.task.public.sets.values(), run.task.public.domains.values()
        starts = np.concatenate([domain.starts for domain in domains])
        assert len(set(starts)) == len(starts) == sum(len(store.tokens) // chunk_size for store in sets)
        everything = np.concatenate([store.tokens for store in sets])
        for domain in domains:
            joined = np.concatenate([everything[start : start + chunk_size] for start in domain.starts])
            assert np.array_equal(domain[np.arange(len(domain))].ravel(), joined[: 16 * len(domain)])


def test_a_column_splits_a_set_into_sources(fresh):
    rows = [{"text": text, "shelf": shelf} for _ in range(9) for shelf, text in TOPICS.items()]
    write_lines(fresh.parent / "books.jsonl", rows)
    public = {"books": {"path": str(fresh.parent / "books.jsonl"), "split_by": "shelf"}}
    with open_run(configure(fresh, public=public)) as run:
        assert run.task.sources.names == tuple(f"books/{topic}" for topic in TOPICS)
        for domain, words in zip(run.task.public.domains.values(), TOPICS.values(), strict=True):
            text = run.task.public.vocabulary.tokenizer.decode(
                domain[np.arange(len(domain))].ravel().tolist()
            )
            assert (words * 9).startswith(text)


def test_private_text_in_a_public_set_is_found(fresh):
    copied = max(mail(), key=lambda row: len(row["text"]))
    write_lines(
        fresh.parent / "sailing.jsonl", [{"text": TOPICS["sailing"]}, {"text": copied["text"].upper()}]
    )
    with open_run(fresh) as run:
        (found,) = run.task.public.overlaps(run.private_data.records)
        assert (found.public, found.units) == ("sailing", (copied[run.config.private.unit],))
