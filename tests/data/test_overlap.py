from dataclasses import replace

import numpy as np
import pytest

from mixmin.data.disk_array import MemoryArray
from mixmin.data.documents import Document
from mixmin.data.overlap import Overlap, document_overlaps, record_overlaps, row_overlaps, token_overlaps
from mixmin.data.records import Records, string_array
from mixmin.data.tables.inputs import ABSENT
from tests.data.samples import encoded, picture, unlabelled, write, write_pictures

LETTER = "The quarterly figures are attached, and they look better than we feared."


def test_the_same_picture_in_another_format_is_found(tmp_path, cache):
    write_pictures(tmp_path / "private", ["ann/a.png", "bob/b.png", "cat/c.png"])
    write(tmp_path / "private/dan/blank.png", encoded(np.zeros((8, 8), np.uint8)))
    write(tmp_path / "one/a.tiff", encoded(picture(2).astype(np.uint16) * 257, "TIFF"))
    write(tmp_path / "one/b.bmp", encoded(picture(0), "BMP"))
    write(tmp_path / "two/a.png", encoded(picture(9)))
    write(tmp_path / "two/blank.bmp", encoded(np.zeros((8, 8), np.uint8), "BMP"))
    private = unlabelled(tmp_path / "private", cache, unit="folder")
    public = {name: unlabelled(tmp_path / name, cache) for name in ("one", "two")}
    assert record_overlaps(private, public) == [Overlap("one", (0, 2), ("ann", "cat"))]
    assert record_overlaps(private.select(np.array([1, 2])), public) == [Overlap("one", (1,), ("cat",))]


def test_any_store_is_compared_by_content(tmp_path, cache):
    write_pictures(tmp_path, ["a.png", "b.png"])
    records = replace(unlabelled(tmp_path, cache), store=None)
    (found,) = record_overlaps(records, {"web": records.select(np.array([1]))})
    assert str(found).startswith("private records also appear in public.web (1, among them the records 2)")


def test_documents_match_whatever_their_spacing_and_case():
    private = [
        Document("Thanks!", "ann"),
        Document(LETTER, "bob"),
        Document(LETTER.replace("better", "worse"), "cat"),
    ]
    public = {
        "web": [Document("Thanks!"), Document(LETTER.upper().replace(", ", "\n").replace("FI", "ﬁ"))],
        "law": [],
    }
    assert document_overlaps(iter(private), public) == [Overlap("web", (1,), ("bob",))]


def table(rows, ids=None):
    rows = np.asarray(rows, dtype=np.float32)
    contents, ids = string_array([""] * len(rows)), ids and string_array(list(map(str, ids)))
    return Records(MemoryArray(rows), np.arange(len(rows)), contents, ids, np.empty((len(rows), 0)))


def shared_rows(private, public):
    return {at for found in row_overlaps(private, {"region": public}) for at in found.records}


def coarse(rng, count, levels=(60, 2, 8, 12)):
    return np.stack([np.minimum(rng.geometric(3 / (size + 2), count), size) for size in levels], axis=1)


def fine(rng, count):
    rows = rng.normal(80, 15, (count, 10)).round()
    return np.where(rng.random(rows.shape) < 0.05, np.nan, rows)


@pytest.mark.parametrize("sizes", [(30, 20_000), (300, 300), (5000, 5000), (5000, 40)])
@pytest.mark.parametrize("kind", ["plain", "numbered", "sorted", "each column thrice", "mostly empty"])
def test_rows_that_agree_by_chance_are_no_copies(sizes, kind):
    def site(rng, count):
        rows = coarse(rng, count)
        if kind == "sorted":
            rows = rows[np.lexsort(rows.T)]
        elif kind == "each column thrice":
            rows = np.hstack([rows, -rows, 2 * rows])
        elif kind == "mostly empty":
            rows = np.hstack([rows, np.where(rng.random((count, 1)) < 0.3, np.nan, fine(rng, count))])
        return table(rows, range(count) if kind in ("numbered", "sorted") else None)

    for rng in map(np.random.default_rng, range(10)):
        assert not shared_rows(*(site(rng, count) for count in sizes))


def test_one_detailed_row_is_a_copy_also_without_some_columns():
    rng = np.random.default_rng(0)
    ours, theirs = fine(rng, 300), fine(rng, 2000)
    assert not shared_rows(table(ours), table(theirs))
    theirs[5] = ours[7]
    assert shared_rows(table(ours), table(theirs)) == {7}
    theirs[:, 0] = ABSENT
    assert shared_rows(table(ours), table(theirs)) == {7}
    assert len(shared_rows(table(ours), table(np.repeat(ours, 5, axis=0)))) == 300


def test_coarse_rows_are_copies_by_their_number_or_their_ids():
    rng = np.random.default_rng(0)
    ours, theirs = coarse(rng, 3000), coarse(rng, 1000)
    assert shared_rows(table(ours), table(np.vstack([ours, theirs])))
    assert shared_rows(table(ours[:, 1:3]), table(ours[::-1, 1:3]))
    some = np.vstack([ours[:3], theirs])
    assert not shared_rows(table(ours), table(some))
    assert shared_rows(table(ours, range(3000)), table(some, [0, 1, 2, *range(5000, 6000)])) == {0, 1, 2}


def test_boilerplate_is_no_copy():
    notice = (
        "This message is confidential. If it has reached you in error, delete it and tell its sender. " * 3
    )
    private = [Document(notice, unit) for unit in ("ann", "bob", "cat")] + [Document(LETTER * 4, "dan")]
    public = {"web": [Document(notice), Document(LETTER * 4)]}
    assert document_overlaps(private, public) == [Overlap("web", (3,), ("dan",))]


def test_a_stock_phrase_is_no_copy_where_such_phrases_recur():
    other = LETTER.replace("better", "worse")
    private = [Document(LETTER, "ann"), Document(other, "bob"), Document(other, "cat")]
    assert not document_overlaps(private, {"web": [Document(LETTER)]})


def test_texts_for_a_classifier_are_compared_by_their_tokens():
    short, long = [3] * 5 + [-1] * 55, list(range(60))
    found = token_overlaps(table([short, long]), {"web": table([long, short])}, pad=-1)
    assert found == [Overlap("web", (1,), ())]


def test_one_blank_file_in_both_sets_is_no_copy(tmp_path, cache):
    for name in ("private", "public"):
        write(tmp_path / name / "blank.png", encoded(np.zeros((8, 8), np.uint8)))
    assert not record_overlaps(
        unlabelled(tmp_path / "private", cache), {"web": unlabelled(tmp_path / "public", cache)}
    )
