"""DICOM files, as a viewer would show them."""

from __future__ import annotations

import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from .pixels import Pixels, Values, eight_bits, of_depth, outside_as_nan, package, require_size, stretched

if TYPE_CHECKING:
    from pydicom import Dataset, FileDataset

MAGIC_BYTES = 132
# Older archives leave out the preamble. Such a file starts with a tag of group 2 or 8, in either byte order,
# and then its type or its length.
_BARE_START = re.compile(rb"[\x02\x08]\0.\0([A-Z]{2}|.\0\0\0)|\0\x08\0.[A-Z]{2}", re.DOTALL)
_ADOBE_YCBCR = re.compile(rb"\xff\xee\0\x0eAdobe.{6}\x01", re.DOTALL)


def is_dicom(start: bytes) -> bool:
    return start[MAGIC_BYTES - 4 : MAGIC_BYTES] == b"DICM" or _BARE_START.match(start) is not None


def read_dataset(source: bytes | Path, only: Sequence[str] | None = None) -> FileDataset:
    """The whole file, or `only` these tags of its header."""
    dataset: FileDataset = package("pydicom", "DICOM").dcmread(
        io.BytesIO(source) if isinstance(source, bytes) else source,
        force=True,
        stop_before_pixels=only is not None,
        specific_tags=only,
    )
    return dataset


def dicom_pixels(data: bytes) -> Pixels:
    dataset = read_dataset(data)
    if "Rows" not in dataset:
        raise ValueError("this DICOM file holds no image")
    num_frames = int(dataset.get("NumberOfFrames") or 1)
    size = (*([num_frames] if num_frames > 1 else []), dataset.Rows, dataset.Columns)
    require_size(size)
    pixels = _displayed(_stored_values(dataset), dataset)
    return pixels[_slice_order(dataset, num_frames)] if num_frames > 1 else pixels


def _displayed(stored: Values, dataset: Dataset) -> Pixels:
    sense = dataset.PhotometricInterpretation
    if sense == "PALETTE COLOR":
        return _palette_colours(stored, dataset)
    if dataset.SamplesPerPixel > 1:
        return eight_bits(stored)
    grey = _grey(stored.reshape(-1, dataset.Rows, dataset.Columns), dataset).reshape(*stored.shape, 1)
    return ~grey if sense == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE" else grey


def _slice_order(dataset: Dataset, num_frames: int) -> list[int]:
    """An enhanced file may store its slices in any order. Frames that are all in one place are a clip."""
    contents = _by_frame(dataset, "FrameContentSequence", num_frames)
    places = [(str(one.get("StackID")), one.get("InStackPositionNumber") or 0) for one in contents]
    if 1 < len(set(places)) < num_frames:
        raise ValueError("it has several echoes or times for a slice; save the volume that is meant")
    return sorted(range(num_frames), key=places.__getitem__)


def _stored_values(dataset: FileDataset) -> Values:
    pydicom = package("pydicom", "DICOM")
    if not dataset.file_meta.get("TransferSyntaxUID"):
        if "PixelData" in dataset and dataset["PixelData"].is_undefined_length:
            raise ValueError("its pixels are compressed, and it has no TransferSyntaxUID to say how")
        is_little_endian, uid = dataset.original_encoding[1], pydicom.uid
        dataset.file_meta.TransferSyntaxUID = (
            uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
        )
    syntax = dataset.file_meta.TransferSyntaxUID
    plugins = set(pydicom.pixels.get_decoder(syntax).available_plugins)
    if syntax in pydicom.uid.JPEGTransferSyntaxes and dataset.BitsStored > 8:
        plugins.discard("pillow")
    if syntax.is_compressed and not plugins:
        raise ImportError(
            f"reading DICOM in {syntax.name} needs a decoder; install `pylibjpeg[libjpeg,openjpeg]`, or "
            "mixmin's extra `medical`"
        )
    if syntax in (pydicom.uid.JPEGBaseline8Bit, pydicom.uid.JPEGExtended12Bit) and "pillow" in plugins:
        # Decoders of lossy JPEG round differently, and Pillow is the one that everybody has.
        # After Adobe's marker it converts the colours itself.
        is_converted = _ADOBE_YCBCR.search(dataset.PixelData)
        dataset.pixel_array_options(decoding_plugin="pillow", as_rgb=not is_converted)
    return dataset.pixel_array


def _grey(stored: Values, dataset: Dataset) -> Pixels:
    """Each frame's rescale, then its first window or look-up table (DICOM PS3.3, C.11)."""
    rescales = _by_frame(dataset, "PixelValueTransformationSequence", len(stored))
    windows = _by_frame(dataset, "FrameVOILUTSequence", len(stored))
    values = [_rescaled(frame, rescale) for frame, rescale in zip(stored, rescales, strict=True)]
    shown = [_windowed(frame, window) for frame, window in zip(values, windows, strict=True)]
    if len(windowed := [frame for frame in shown if frame is not None]) == len(shown):
        return np.stack(windowed)
    if stored.dtype.kind == "u" and dataset.BitsStored < 16 and all(map(np.array_equal, values, stored)):
        return stretched(stored, 0, 2**dataset.BitsStored - 1)
    if (padding := dataset.get("PixelPaddingValue")) is None:
        return eight_bits(np.stack(values))
    limit = dataset.get("PixelPaddingRangeLimit")
    # Writers often give these the wrong sign's type.
    low, high = np.sort(np.array([padding, padding if limit is None else limit]).astype(stored.dtype))
    return eight_bits(outside_as_nan(np.stack(values), (low <= stored) & (stored <= high)))


def _by_frame(dataset: Dataset, group: str, num_frames: int) -> list[Dataset]:
    """An enhanced file keeps in functional groups what a classic one has at its top level (C.7.6.16)."""
    shared = (dataset.get("SharedFunctionalGroupsSequence") or [{}])[0].get(group) or [dataset]
    frames = dataset.get("PerFrameFunctionalGroupsSequence") or [{}] * num_frames
    if len(frames) != num_frames:
        raise ValueError(f"it has {num_frames} frames, and functional groups for {len(frames)}")
    return [(frame.get(group) or shared)[0] for frame in frames]


def _rescaled(stored: Values, tags: Dataset) -> Values:
    if tags.get("ModalityLUTSequence"):
        table, index, _ = _look_up(stored, tags.ModalityLUTSequence[0], "LUT")
        return table[index]
    slope, intercept = (_first(tags, name) for name in ("RescaleSlope", "RescaleIntercept"))
    if slope is None and intercept is None:
        return stored
    return stored.astype(np.float64) * (slope or 1) + (intercept or 0)


def _windowed(values: Values, tags: Dataset) -> Pixels | None:
    if tags.get("VOILUTSequence"):
        table, index, bits = _look_up(values, tags.VOILUTSequence[0], "LUT")
        return of_depth(table, bits)[index]
    centre, width = (_first(tags, name) for name in ("WindowCenter", "WindowWidth"))
    if centre is None or width is None or width <= 1e-6:
        return None
    if values.dtype.kind == "f":
        values = np.nan_to_num(values, nan=centre - 10 * width)
    # pydicom's own windowing maps onto a range that depends on the rescale, and would have to be undone.
    function = tags.get("VOILUTFunction")
    if function == "SIGMOID":
        return stretched(np.tanh(2 * (values - centre) / width), -1, 1)
    exact = function == "LINEAR_EXACT" or width <= 1
    return stretched(values, centre - width / 2, centre + width / 2 - (0 if exact else 1))


def _palette_colours(stored: Values, dataset: Dataset) -> Pixels:
    if "RedPaletteColorLookupTableData" not in dataset:
        segmented = package("pydicom.pixels", "DICOM").apply_color_lut(stored, dataset)[..., :3]
        return stretched(segmented, 0, np.iinfo(segmented.dtype).max)
    found = [
        _look_up(stored, dataset, f"{colour}PaletteColorLookupTable") for colour in ("Red", "Green", "Blue")
    ]
    return eight_bits(np.stack([table for table, _, _ in found], axis=-1))[found[0][1]]


def _look_up(values: Values, tags: Dataset, name: str) -> tuple[Values, NDArray[np.int32], int]:
    """A table, each value's place in it, and its depth. pydicom's places wrap around in a table of bytes."""
    (length, first, bits), entries = tags[f"{name}Descriptor"].value, tags[f"{name}Data"].value
    length = length % 2**16 or 2**16
    if isinstance(entries, bytes):
        word = ">u2" if tags.original_encoding[1] is False else "<u2"
        entries = np.frombuffer(entries, word if len(entries) >= 2 * length else "u1", length)
    # A file without types does not say that this number is negative.
    if first >= 2**15 and values.max() < first:
        first -= 2**16
    index = (np.rint(values).astype(np.int32) - first).clip(0, length - 1)
    return np.atleast_1d(entries).astype(np.uint16), index, bits


def _first(tags: Dataset, keyword: str) -> float | None:
    value = tags.get(keyword)
    if value is None or value == "":
        return None
    return float(value if isinstance(value, int | float | str) else value[0])
