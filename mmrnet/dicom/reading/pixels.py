"""Read the pixels of frames, on several threads, into a stack in HU."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from typing import IO, BinaryIO, cast

import numpy as np
from pydicom.encaps import generate_frames

from mmrnet.codes import Reason
from mmrnet.dicom.reading.compression import Decoded, decompress
from mmrnet.dicom.reading.elements import inflate
from mmrnet.dicom.reading.files import Source, brief
from mmrnet.dicom.reading.header import Frame
from mmrnet.dicom.reading.hounsfield import clear_padding, compact, stored_values, to_hu
from mmrnet.errors import ImageError
from mmrnet.hardware import cpu_count

EXPORT_AGAIN = "Export the series again"
MAX_THREADS = 8
_FRAMES_IN_FLIGHT = 32
_MAX_HU = 1e6


class _PastInt16Error(Exception):
    pass


def read_stack(frames: Sequence[Frame]) -> np.ndarray:
    """Return frames of one size as [frame, row, column] in HU: int16 if exact, else float32."""
    if all(value.is_integer() for frame in frames for value in frame.rescale or ()):
        try:
            return _read_as(frames, np.int16)
        except _PastInt16Error:
            pass
    return compact(_read_as(frames, np.float32))


def pixel_hashes(frames: Sequence[Frame], *, decoded: bool) -> dict[Frame, bytes]:
    """Return a digest of each readable frame: of its HU if `decoded`, else of its stored bytes."""
    digests = {}
    for places in _by_file(frames):
        try:
            for place, data in _stored(frames, places):
                if decoded:
                    data = _frame_hu(frames[place], data)[0].astype(np.float32).tobytes()
                digests[frames[place]] = hashlib.sha256(data).digest()
        except ImageError:
            continue  # It is refused later, if its series is the one read.
    return digests


def _read_as(frames: Sequence[Frame], dtype: type) -> np.ndarray:
    stack: np.ndarray = np.empty((len(frames), *frames[0].layout[:2]), dtype)
    encodings: list[object] = [None] * len(frames)

    def fill(item: tuple[int, bytes]) -> None:
        place, data = item
        frame = frames[place]
        hu, settings = _frame_hu(frame, data)
        if dtype is np.int16 and hu.max() > np.iinfo(np.int16).max:
            raise _PastInt16Error
        stack[place] = hu
        encodings[place] = (frame.layout, frame.rescale, settings)

    def fill_from_file(places: list[int]) -> None:
        for item in _stored(frames, places):
            fill(item)

    files = _by_file(frames)
    with ThreadPoolExecutor(min(MAX_THREADS, cpu_count())) as pool:
        list(pool.map(fill_from_file, [places for places in files if len(places) == 1]))
        for items in (_stored(frames, places) for places in files if len(places) > 1):
            while batch := list(islice(items, _FRAMES_IN_FLIGHT)):
                list(pool.map(fill, batch))
    _check_encodings(stack, encodings, frames)
    return stack


def _by_file(frames: Sequence[Frame]) -> list[list[int]]:
    files: dict[Source, list[int]] = defaultdict(list)
    for place, frame in enumerate(frames):
        files[frame.source].append(place)
    return list(files.values())


@contextmanager
def _decoding(frame: Frame) -> Iterator[None]:
    if frame.damage:
        code = Reason(frame.damage_reason.code)
        raise ImageError(f"{frame.damage_reason}. {EXPORT_AGAIN}.", code)
    try:
        yield
    except Exception as error:  # Decoders and zipfile raise errors of many types on damage.
        message = f"{frame.source} cannot be decoded: {brief(error)}. {EXPORT_AGAIN}."
        raise ImageError(message, Reason.UNREADABLE) from error


def _stored(frames: Sequence[Frame], places: list[int]) -> Iterator[tuple[int, bytes]]:
    """Yield the stored bytes of those frames, all of one file, in the file's order."""
    first = frames[places[0]]
    wanted = {frames[place].number: place for place in places}
    with _decoding(first), first.source.open() as file:
        stream: IO[bytes] = file
        if first.deflated_from:
            file.seek(first.deflated_from)
            stream = inflate(file)
        if first.layout.encapsulated:
            stream.seek(first.offset)
            found = generate_frames(cast(BinaryIO, stream), number_of_frames=first.layout.frames)
            for number, data in enumerate(found):
                if number in wanted:
                    yield wanted.pop(number), data
            if wanted:
                raise ValueError("its pixel data is cut short")
        for number, place in sorted(wanted.items()):
            stream.seek(first.offset + number * first.layout.frame_bytes)
            yield place, stream.read(first.layout.frame_bytes)
        if first.source.member and len(places) == first.layout.frames:
            file.read(2**20)  # A zip member's checksum is tested on reaching its end.


def _frame_hu(frame: Frame, data: bytes) -> tuple[np.ndarray, bytes]:
    layout = frame.layout
    with _decoding(frame):
        if layout.encapsulated:
            decoded = decompress(data, layout)
            high_bit = decoded.bits - 1
        else:
            word = np.dtype(f"{'<' if layout.little_endian else '>'}u{layout.bits_allocated // 8}")
            words = np.frombuffer(data, word).astype(word.newbyteorder("="), copy=False)
            decoded = Decoded(words, layout.bits_stored)
            is_sound = layout.bits_stored <= layout.high_bit + 1 <= layout.bits_allocated
            high_bit = layout.high_bit if is_sound else layout.bits_stored - 1
        words = decoded.words.reshape(layout.rows, layout.columns)
    if words.dtype.itemsize * 8 < decoded.bits:
        words = words.astype(f"{words.dtype.kind}{layout.bits_allocated // 8}")
    bits, signed = decoded.bits, layout.signed
    values = stored_values(words, bits=bits, high_bit=high_bit, signed=signed)
    if frame.rescale is None and values.min() >= 0:
        raise ImageError(
            f"{frame.source} has no RescaleIntercept and no value below 0, so it is not in HU. "
            f"{EXPORT_AGAIN} with its rescale tags.",
            Reason.NOT_CT,
        )
    rescale = frame.rescale or (1.0, 0.0)
    hu = to_hu(values, *rescale)
    tagged = np.array(layout.padding, np.int64).astype(words.dtype)
    tagged = stored_values(tagged, bits=bits, high_bit=bits - 1, signed=signed)
    clear_padding(hu, to_hu(tagged, *rescale))
    if (rescale[0] != 1 or bits > 16) and hu.max() > _MAX_HU:
        raise ImageError(
            f"{frame.source} reaches {hu.max():.3g}, which is not HU. {EXPORT_AGAIN}.",
            Reason.NOT_CT,
        )
    return hu, decoded.settings


def _check_encodings(stack: np.ndarray, encodings: list[object], frames: Sequence[Frame]) -> None:
    """Refuse a slice that is encoded unlike its two neighbours and also looks unlike them.

    This is the only sign of a damaged rescale, bit depth or codec setting.
    """
    last = len(stack) - 1
    for place in range(len(stack) if last >= 2 else 0):
        near, far = {0: (1, 2), last: (last - 1, last - 2)}.get(place, (place - 1, place + 1))
        if encodings[near] == encodings[far] != encodings[place]:
            odd, first, second = stack[[place, near, far], ::2, ::2].astype(np.float32)
            if np.abs(odd - first).mean() > 2 * np.abs(first - second).mean() + 20:
                raise ImageError(
                    f"{frames[place].source} differs from its neighbours in encoding and in "
                    f"values, so its header is probably damaged. {EXPORT_AGAIN}.",
                    Reason.UNREADABLE,
                )
