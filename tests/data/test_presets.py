import csv
import gzip
from pathlib import Path

import numpy as np
import pytest

from mixmin.config.data import Private
from mixmin.config.presets import CHEXPERT_FINDINGS, NIH_FINDINGS
from mixmin.errors import InputError
from tests.data.samples import encoded, picture, pixels_of, private_images, seeds_of, write, write_pictures

REAL_NIH = Path(__file__).parents[3] / "shared/data/formats/nih_data_entry_head.csv"
SUBGROUPS = ["age", "sex", "view", "split"]


def positives(records):
    return [
        [name for name, value in zip(records.label_names, row, strict=True) if value == 1]
        for row in records.labels
    ]


def attributes(records):
    return [values.tolist() for values in records.attributes.values()]


@pytest.mark.parametrize("path", [".", "Data_Entry_2017.csv"])
def test_nih(tmp_path, cache, path):
    write_pictures(tmp_path, ["images_001/images/00090001_000.png", "images_012/images/00090002_000.png"])
    write(tmp_path / "BBox_List_2017.csv", "Image Index,Finding Label\n")
    write(tmp_path / "train_val_list.txt", "00090001_000.png\n")
    write(tmp_path / "test_list.txt", "00090002_000.png")
    write(
        tmp_path / "Data_Entry_2017.csv",
        "Image Index,Finding Labels,Patient ID,Patient Age,Patient Gender,View Position,"
        "OriginalImage[Width,Height],\n"
        "00090001_000.png,Mass|Hernia,90001,058Y,F,PA,9,9\n00090002_000.png,No Finding,90002,006M,M,AP,9,9\n",
    )
    records = private_images(tmp_path / path, cache, preset="nih", keep=[*SUBGROUPS, "Patient Age"])
    assert (seeds_of(records), records.ids.tolist()) == ([0, 1], ["90001", "90002"])
    assert (records.label_names, positives(records)) == (NIH_FINDINGS, [["Mass", "Hernia"], []])
    assert attributes(records) == [["58", "0.5"], ["F", "M"], ["PA", "AP"], ["train", "test"], ["58", "0.5"]]


@pytest.mark.skipif(not REAL_NIH.exists(), reason="needs the head of NIH's table in ../shared/data/formats")
def test_real_rows_of_nih(tmp_path, cache):
    rows = list(csv.reader(REAL_NIH.read_text().splitlines()))[1:]
    for at, row in enumerate(rows):
        write(tmp_path / f"images_{at % 12 + 1:03}/images" / row[0], encoded(picture()))
    records = private_images(REAL_NIH, cache, preset="nih", image_root=tmp_path, keep=["age"])
    assert records.ids.tolist() == [row[3] for row in rows]
    assert attributes(records) == [[row[4] for row in rows]]
    assert list(map(set, positives(records))) == [set(row[1].split("|")) - {"No Finding"} for row in rows]


@pytest.fixture
def chexpert(tmp_path):
    files = [
        "train/patient00001/study1/view1_frontal.jpg",
        "train/patient00001/study2/view2_lateral.jpg",
        "valid/patient64541/study1/view1_frontal.jpg",
    ]
    write_pictures(tmp_path, files)
    header = f"Path,Sex,Age,Frontal/Lateral,AP/PA,{','.join(CHEXPERT_FINDINGS)}\n"
    rest = ["Female,68,Frontal,AP,1.0,0.0,", "Female,69,Lateral,,,-1.0,1.0", "Male,40,Frontal,PA,0.0,0.0,1.0"]
    rows = [
        f"CheXpert-v1.0-small/{file},{cells}{',' * 11}\n" for file, cells in zip(files, rest, strict=True)
    ]
    write(tmp_path / "train.csv", header + "".join(rows[:2]))
    write(tmp_path / "valid.csv", header + rows[2])
    return tmp_path


@pytest.mark.parametrize(("uncertain", "meant"), [("unknown", -1), ("positive", 1), ("negative", 0)])
def test_chexpert(chexpert, cache, uncertain, meant):
    records = private_images(chexpert, cache, preset="chexpert", uncertain=uncertain, keep=SUBGROUPS)
    assert seeds_of(records) == [0, 1, 2]
    assert records.ids.tolist() == ["patient00001", "patient00001", "patient64541"]
    assert records.labels[:, :4].tolist() == [[1, 0, 0, 0], [0, meant, 1, 0], [0, 0, 1, 0]]
    assert attributes(records)[2:] == [["AP", "Lateral", "PA"], ["train", "train", "valid"]]


def test_a_preset_yields_to_the_users_keys(chexpert, cache):
    keys = {"classes": ["Cardiomegaly"], "blank": "unknown", "where": {"view": ["AP", "PA"]}}
    assert private_images(chexpert, cache, preset="chexpert", **keys).labels.tolist() == [[-1], [1]]
    spec = Private(name="a", path="a", preset="chexpert", unit=None, aliases={"Pleural Effusion": "Effusion"})
    assert (spec.unit, spec.classes[10]) == ("patient", "Effusion")


def test_a_layout_that_is_not_there_is_named(chexpert, cache):
    with pytest.raises(InputError, match="has no Data_Entry"):
        private_images(chexpert, cache, preset="nih")
    table = chexpert / "valid.csv"
    table.write_text(table.read_text().replace("patient64541/", ""))
    with pytest.raises(InputError, match=r"valid\.csv, line 2, column 'Path'"):
        private_images(chexpert, cache, preset="chexpert")


def test_mimic_cxr(tmp_path, cache):
    images = [
        ("a-1", "10000001", "51", "PA", "train"),
        ("a-2", "10000001", "51", "LL", "train"),
        ("b-1", "19000002", "52", "AP", "test"),
    ]
    write_pictures(
        tmp_path, [f"files/p{who[:2]}/p{who}/s{study}/{name}.jpg" for name, who, study, *_ in images]
    )
    listed = "\n".join(["dicom_id,subject_id,study_id,ViewPosition,split", *map(",".join, images)])
    tables = {
        "metadata": "\n".join(line.rpartition(",")[0] for line in listed.splitlines()),
        "split": listed,
        "chexpert": f"subject_id,study_id,{','.join(CHEXPERT_FINDINGS)}\n10000001,51,,-1.0,1.0{',' * 11}",
    }
    for name, table in tables.items():
        write(tmp_path / f"mimic-cxr-2.0.0-{name}.csv.gz", gzip.compress(table.encode()))
    records = private_images(tmp_path, cache, preset="mimic_cxr", keep=["view", "split"])
    assert (seeds_of(records), records.ids.tolist()) == ([0, 1, 2], ["10000001", "10000001", "19000002"])
    assert records.labels[:, :3].tolist() == [[0, -1, 1], [0, -1, 1], [-1, -1, -1]]
    assert attributes(records) == [["PA", "LL", "AP"], ["train", "train", "test"]]


def medmnist(path, images, labels):
    np.savez_compressed(
        path, train_images=images[:2], train_labels=labels[:2], test_images=images[2:], test_labels=labels[2:]
    )
    return path


PICTURES = np.stack([picture(seed) for seed in range(3)])


def test_medmnist_with_one_class_a_row(tmp_path, cache):
    file = medmnist(tmp_path / "breastmnist_64.npz", PICTURES, np.array([[0], [1], [0]], dtype=np.uint8))
    records = private_images(file, cache, preset="medmnist", exclusive=True, keep=["split"])
    assert (seeds_of(records), attributes(records)) == ([0, 1, 2], [["train", "train", "test"]])
    assert positives(records) == [["malignant"], ["normal, benign"], ["malignant"]]


def test_medmnist_with_several(tmp_path, cache):
    labels = (picture(0, (3, 14)) > 128).astype(np.uint8)
    file = medmnist(tmp_path / "chestmnist.npz", np.asfortranarray(PICTURES), labels)
    records = private_images(file, cache, preset="medmnist")
    assert (seeds_of(records), records.labels.tolist()) == ([0, 1, 2], labels.tolist())


def test_medmnist_volumes_under_another_name(tmp_path, cache):
    volumes = picture(0, (3, 5, 6, 7))
    file = medmnist(tmp_path / "ours.npz", volumes, np.array([2, 0, 2]))
    records = private_images(file, cache, classes=["2"], shape=(1, 5, 6, 7))
    assert (pixels_of(records)[:, 0].tolist(), records.labels.tolist()) == (volumes.tolist(), [[1], [0], [1]])


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (np.array([0, 1, 5]), "label 5 is not among"),
        (np.array([0, 1]), "shorter"),
        (np.array([0, 1, {}]), "pickle"),
    ],
)
def test_faults_of_medmnist(tmp_path, cache, labels, cause):
    with pytest.raises(InputError, match=f"pneumoniamnist.npz.*{cause}"):
        private_images(medmnist(tmp_path / "pneumoniamnist.npz", PICTURES, labels), cache, preset="medmnist")
