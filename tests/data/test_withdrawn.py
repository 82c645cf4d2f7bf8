import pytest

from mixmin.config.data import Private
from mixmin.data.images.records import read_images
from mixmin.data.private import read_private
from mixmin.errors import InputError
from tests.data.samples import GREY, seeds_of, write, write_pictures


@pytest.fixture
def read(tmp_path, cache):
    """The image of 007 has been deleted."""
    write_pictures(tmp_path, ["a.png", "b.png", "c.png", "d.png"])
    write(tmp_path / "train.csv", "image,id\na.png,1\ngone.png,007\nb.png,Zoë\n")
    write(tmp_path / "test.csv", "image,id\nc.png,2\nd.png,03\n")

    def read(withdrawn):
        file = tmp_path / "out.txt" if withdrawn is None else write(tmp_path / "out.txt", withdrawn)
        test = {"path": str(tmp_path / "test.csv")}
        spec = Private(name="a", path=str(tmp_path / "train.csv"), unit="id", test=test, exclude=file)
        return read_private(spec, lambda spec, keep: read_images(spec, GREY, cache, labels=None))

    return read


@pytest.mark.parametrize(
    "withdrawn",
    [
        "007\nZoë\n2\n",
        "\ufeffID\r\n 007 \r\n\r\nZoë\r\n2.0",
        '"id"\n"007"\n"Zoë"\n"2"\n'.encode("utf-16"),
        '="007"\nZoë\n2\n2'.encode("cp1252"),
        "id,date\n007,2026-01-01\nZoë,2026-01-02\n2,\n",
        "Withdrawals\n\nwhen;ID;why\n1.1.2026;007;moved, far\n;Zoë;\n;2;\n",
    ],
)
def test_each_form_of_list(read, withdrawn, caplog):
    data = read(withdrawn)
    assert (seeds_of(data.records), seeds_of(data.fixed_test)) == ([0], [3])
    assert len(data.records.store) == 1
    assert not caplog.text


def test_an_id_that_is_simply_not_in_the_data_is_told(read, caplog):
    assert read("007\n12\n").fixed_test.ids.tolist() == ["2", "03"]
    assert "not in the data: '12'" in caplog.text


def test_an_id_that_misses_its_lookalike_is_refused(read):
    with pytest.raises(InputError, match="'3' is not in the data, but '03' is"):
        read("007\n3\n12\n")


@pytest.mark.parametrize(
    ("withdrawn", "cause"),
    [(None, "cannot read"), ("007\n1.23E+15", "line 2.*rounded"), (b"PK\x03\x04 sheet", "no text file")],
)
def test_a_list_that_cannot_be_trusted_stops_the_run(read, withdrawn, cause):
    with pytest.raises(InputError, match=cause):
        read(withdrawn)


def test_a_list_needs_a_unit():
    with pytest.raises(ValueError, match="needs unit"):
        Private(name="a", path="a.csv", exclude="out.txt")
