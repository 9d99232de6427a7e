"""Decode one compressed frame, after checking that it is whole and of the promised size.

The decoders take a truncated frame without complaint and allocate whatever its header claims,
so nothing reaches them unchecked. Every fault raises `ValueError` or the decoder's own error.
"""

import struct
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from pydicom.uid import UID, RLELossless

from mmrnet.dicom.reading.header import PixelFormat

_JPEG_START, _JPEG_2000_START, _END = b"\xff\xd8", b"\xff\x4f\xff\x51", b"\xff\xd9"
_JPEG_FRAME_MARKERS = (0xC0, 0xC1, 0xC2, 0xC3, 0xF7)
_LOSSLESS_JPEG, _JPEG_LS, _SCAN = 0xC3, 0xF7, 0xDA


class Decoded(NamedTuple):
    words: np.ndarray  # [row, column]
    bits: int  # How many low bits of each word hold the value.
    settings: bytes = b""  # The part of the stream's header that the slices of a series share.


def decompress(data: bytes, layout: PixelFormat) -> Decoded:
    """Decode a frame by what its bytes are, since files mislabel one JPEG as another."""
    if layout.syntax == RLELossless:
        return _rle(data, layout)
    if data.startswith(_JPEG_START):
        return _jpeg(_up_to_end_marker(data), layout)
    start = data.find(_JPEG_2000_START, 0, 4096)  # It may follow the boxes of a JP2 file.
    if start >= 0:
        return _jpeg_2000(_up_to_end_marker(data[start:]), layout)
    name = UID(layout.syntax, validation_mode=0).name
    raise ValueError(f"its frame, marked {name!r}, is not JPEG, JPEG-LS, JPEG 2000 or RLE")


def _up_to_end_marker(data: bytes) -> bytes:
    end = data.rfind(_END)
    if end < 0 or len(data[end + 2 :].strip(b"\x00\xff")) > 1:
        raise ValueError("its compressed frame is cut short")
    return data[: end + 2]


def _check_size(rows: int, columns: int, channels: int, bits: int, layout: PixelFormat) -> None:
    if (rows, columns, channels) != (layout.rows, layout.columns, 1) or not 2 <= bits <= 32:
        raise ValueError(
            f"its compressed frame has {rows} × {columns} × {channels} values of {bits} bits, "
            f"and its header says {layout.rows} × {layout.columns}"
        )


def _jpeg(data: bytes, layout: PixelFormat) -> Decoded:
    import imagecodecs

    segments: dict[int, bytes] = {}
    position = 2
    while _SCAN not in segments:
        lead, marker, length = struct.unpack_from(">BBH", data, position)
        if lead != 0xFF:
            raise ValueError("its JPEG header is damaged")
        if marker == 0xFF:  # A fill byte.
            position += 1
            continue
        segments[marker] = data[position + 4 : position + 2 + length]
        position += 2 + length
    kinds = [marker for marker in _JPEG_FRAME_MARKERS if marker in segments]
    if len(kinds) != 1:
        raise ValueError("its JPEG process is damaged or unsupported")
    bits, rows, columns, channels = struct.unpack_from(">BHHB", segments[kinds[0]])
    _check_size(rows, columns, channels, bits, layout)
    settings = segments[kinds[0]] + segments[_SCAN]
    if kinds[0] == _JPEG_LS:
        return Decoded(imagecodecs.jpegls_decode(data), min(bits, layout.bits_stored), settings)
    if kinds[0] == _LOSSLESS_JPEG and (len(data) - position) * 8 < rows * columns:
        raise ValueError("its compressed frame is cut short")  # A pixel takes a bit or more.
    return Decoded(imagecodecs.jpeg8_decode(data), layout.bits_stored, settings)


def _jpeg_2000(data: bytes, layout: PixelFormat) -> Decoded:
    import imagecodecs

    right, bottom, left, top, *tile, _, _, channels, depth, x_step, y_step = struct.unpack_from(
        ">8LHBBB", data, 8
    )
    bits = (depth & 0x7F) + 1
    _check_size(bottom - top, right - left, channels, bits, layout)
    if (x_step, y_step) != (1, 1) or min(tile) < min(16, layout.rows, layout.columns):
        raise ValueError("its JPEG 2000 header is damaged")
    first = position = data.index(b"\xff\x90\x00\x0a")
    while position < len(data) - 2:  # Each tile-part gives its length, or 0 if it is the last.
        marker, _, _, length = struct.unpack_from(">HHHL", data, position)
        position = position + length if length else len(data) - 2
        if marker != 0xFF90 or position > len(data) - 2:
            raise ValueError("its compressed frame is cut short")
    words = imagecodecs.jpeg2k_decode(data, numthreads=1)
    is_signed = words.dtype.kind == "i"
    bits = layout.bits_stored if is_signed else min(bits, layout.bits_stored)
    return Decoded(words, bits, data[:first])


def _rle(data: bytes, layout: PixelFormat) -> Decoded:
    import imagecodecs

    count, *starts = struct.unpack_from("<16L", data)
    bounds = [*starts[:count], len(data)]
    if count != layout.bits_allocated // 8 or bounds[0] != 64 or bounds != sorted(bounds):
        raise ValueError("its RLE header is damaged")
    pixels = layout.rows * layout.columns
    words = np.zeros(pixels, f"u{count}")
    for start, end in pairwise(bounds):  # One plane for each byte, the highest first.
        try:
            plane = imagecodecs.packbits_decode(data[start:end])
        except imagecodecs.PackbitsError:  # The byte that pads a segment to an even length.
            plane = imagecodecs.packbits_decode(data[start : end - 1])
        if not pixels <= len(plane) <= pixels + 1:
            raise ValueError("its compressed frame is cut short or of the wrong size")
        words = (words << 8 if count > 1 else words) | np.frombuffer(plane, np.uint8, pixels)
    return Decoded(words.reshape(layout.rows, layout.columns), layout.bits_stored)
