"""Made-up data in the layouts that the studies read. Each label lights one pixel of a noisy picture."""

import csv
import json

import numpy as np

from mixmin.config.presets import CHEXPERT_FINDINGS, NIH_FINDINGS
from tests.data.samples import encoded, write


def scans(count, seed, findings=NIH_FINDINGS, brightest=100):
    """Each picture's file, and the findings that it shows."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        present = rng.random(len(findings)) < 0.3
        pixels = rng.integers(0, brightest, 64, dtype=np.uint8)
        pixels[4 * np.flatnonzero(present)] = 255
        yield (
            encoded(pixels.reshape(8, 8)),
            [name for name, there in zip(findings, present, strict=True) if there],
        )


def write_nih(folder):
    rows = [["Image Index", "Finding Labels", "Patient ID", "Patient Age", "Patient Gender", "View Position"]]
    for row, (image, findings) in enumerate(scans(60, 0)):
        name = f"{row // 2:08}_{row % 2:03}.png"
        write(folder / "images_001/images" / name, image)
        rows.append([name, "|".join(findings) or "No Finding", row // 2, "058Y", "F", "PA"])
    _write_table(folder / "Data_Entry_2017.csv", rows)
    write(folder / "train_val_list.txt", "\n".join(row[0] for row in rows[1:41]))
    write(folder / "test_list.txt", "\n".join(row[0] for row in rows[41:]))


def write_chexpert(folder):
    rows = [["Path", "Sex", "Age", "Frontal/Lateral", "AP/PA", *CHEXPERT_FINDINGS]]
    for row, (image, findings) in enumerate(scans(30, 1, CHEXPERT_FINDINGS)):
        path = f"train/patient{row:05}/study1/view1_frontal.jpg"
        write(folder / path, image)
        rows.append([f"CheXpert-v1.0-small/{path}", "Male", 50, "Frontal", "AP", *_flags(findings)])
    _write_table(folder / "train.csv", rows)


def write_mimic_cxr(folder):
    images = [["dicom_id", "subject_id", "study_id", "ViewPosition"]]
    labels = [["subject_id", "study_id", *CHEXPERT_FINDINGS]]
    for row, (image, findings) in enumerate(scans(30, 1, CHEXPERT_FINDINGS)):
        subject, study = 10_000_000 + row, 50_000_000 + row
        write(folder / f"files/p10/p{subject}/s{study}/scan-{row}.jpg", image)
        images.append([f"scan-{row}", subject, study, "PA"])
        labels.append([subject, study, *_flags(findings)])
    _write_table(folder / "mimic-cxr-2.0.0-metadata.csv", images)
    _write_table(folder / "mimic-cxr-2.0.0-chexpert.csv", labels)


def write_maildir(folder):
    for user in range(30):
        message = f"From: user{user}@example.com\nSubject: lunch\n\n{_prose(user)}\n"
        write(folder / f"user-{user}/sent_items/1.", message)


def write_texts(path, seed):
    write(path, "\n".join(json.dumps({"text": _prose(100 * seed + line)}) for line in range(4)))


def _prose(seed):
    words = ["we", "meet", "at", "noon", "to", "talk", "about", "the", "new", "pipeline"]
    return " ".join(np.random.default_rng(seed).choice(words, 20))


def _flags(findings):
    return ["1.0" if name in findings else "" for name in CHEXPERT_FINDINGS]


def _write_table(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
