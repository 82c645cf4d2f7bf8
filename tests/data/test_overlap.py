from dataclasses import replace

import numpy as np

from mixmin.data.documents import Document
from mixmin.data.overlap import Overlap, document_overlaps, record_overlaps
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
