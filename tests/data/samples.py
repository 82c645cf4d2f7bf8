"""Small files for the readers' tests, and short ways to read them."""

import io

import numpy as np
from PIL import Image

from mixmin.config.data import Data, Private
from mixmin.data.documents import read_documents
from mixmin.data.images.records import read_images
from mixmin.data.labels import LabelReader

SIDE = 8
GREY = (1, SIDE, SIDE)


def picture(seed=0, shape=(SIDE, SIDE)):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def encoded(pixels, kind="PNG", **options):
    file = io.BytesIO()
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(file, kind, **options)
    return file.getvalue()


def npy(values):
    file = io.BytesIO()
    np.save(file, values)
    return file.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_pictures(folder, names):
    for seed, name in enumerate(names):
        write(folder / name, encoded(picture(seed)))


def private_images(path, cache, *, keep=(), shape=GREY, exclusive=False, **keys):
    spec = Private(name="test", path=str(path), **keys)
    labels = LabelReader(spec, spec.classes, exclusive)
    return read_images(spec, shape, cache, labels=labels, label_names=spec.classes, keep=keep)


def unlabelled(path, cache, *, keep=(), **keys):
    return read_images(Data(path=str(path), **keys), GREY, cache, labels=None, keep=keep)


def pixels_of(records):
    return records.store[records.rows]


def seeds_of(records):
    """Which `picture` each record is."""
    known = {picture(seed).tobytes(): seed for seed in range(20)}
    return [known[pixels.tobytes()] for pixels in pixels_of(records)]


def documents(path, *, keep=(), **keys):
    """A local set needs no cache, so none is given."""
    return list(read_documents(Data(path=str(path), **keys), None, keep=keep))


def texts_and_units(path, **keys):
    return [(document.text, document.unit) for document in documents(path, **keys)]


def private_texts(path, cache=None, **keys):
    found = read_documents(Private(name="test", path=str(path), **keys), cache)
    return [(document.text, document.unit) for document in found]


def message(body="Hello.", sender="ann@example.com", headers=""):
    head = f"Message-ID: <1@example.com>\nFrom: {sender}\nSubject: Plans\n{headers}\n".encode()
    return head + (body.encode() if isinstance(body, str) else body)


def dicom(stored, *, bits=None, photometric="MONOCHROME2", **tags):
    import pydicom

    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(stored, photometric, bits or stored.itemsize * 8)
    dataset.update(tags)
    return dataset


def saved(dataset):
    file = io.BytesIO()
    dataset.save_as(file, enforce_file_format=True)
    return file.getvalue()
