"""Parse chosen elements of a DICOM file, up to its pixel data, and read their raw values.

`parse_fast` reads an intact little-endian header about four times as fast as pydicom does, and
`parse` gives every other header to pydicom. Neither uses pydicom's conversion of values, because
it is slow and rejects the small violations of the standard that are common in real exports.
"""

import io
import math
import struct
import sys
import zlib
from dataclasses import dataclass
from typing import IO, BinaryIO, cast

from pydicom.charset import convert_encodings, decode_bytes
from pydicom.datadict import keyword_dict
from pydicom.dataelem import RawDataElement
from pydicom.dataset import Dataset
from pydicom.filereader import read_dataset
from pydicom.tag import BaseTag
from pydicom.uid import DeflatedExplicitVRLittleEndian, ExplicitVRBigEndian
from pydicom.valuerep import EXPLICIT_VR_LENGTH_32, STANDARD_VR

from mmrnet.codes import Reason
from mmrnet.dicom.reading import limits
from mmrnet.errors import ImageError

UNDEFINED_LENGTH = 0xFFFFFFFF
_PIXEL_DATA = 0x7FE00010
_SEQUENCE_END = 0xFFFEE0DD
_META_TAGS = frozenset({0x00020002, 0x00020003, 0x00020010})  # SOP class and instance; syntax.
_VR_NAMES = {vr.value.encode(): vr.value for vr in STANDARD_VR}
_LONG_VRS = {vr.value for vr in EXPLICIT_VR_LENGTH_32}
_short_start, _long_length = struct.Struct("<HH2sH").unpack_from, struct.Struct("<L").unpack_from


class Elements:
    """The values of a data set by keyword. An absent element reads as empty."""

    def __init__(self, *datasets: Dataset, little_endian: bool = True) -> None:
        """Later data sets override earlier ones."""
        self._datasets = datasets
        self._order = "<" if little_endian else ">"
        self._raw = {int(tag): raw for dataset in datasets for tag, raw in dataset.items()}

    def __contains__(self, keyword: str) -> bool:
        return keyword_dict[keyword] in self._raw

    def raw(self, keyword: str) -> bytes:
        element = self._raw.get(keyword_dict[keyword])
        value = None if element is None else element.value
        return value if isinstance(value, bytes) else b""

    def text(self, keyword: str) -> str:
        """Return one printable line. Several values stay joined by backslashes."""
        value = self.raw(keyword)[:1024]
        if value.isascii() and b"\x1b" not in value:
            text = value.decode()
        else:
            declared = self.raw("SpecificCharacterSet").decode("latin-1").strip(" \0")
            try:
                text = decode_bytes(value, convert_encodings(declared.split("\\")), set())
                if not declared:
                    text = value.decode("utf-8")
            except (ValueError, LookupError):
                text = value.decode("latin-1")
        text = text.strip(" \0")
        if not text.isprintable():
            text = "".join(letter if letter.isprintable() else " " for letter in text).strip()
        return sys.intern(text)

    def private_text(self, creator: str, tag: int) -> str:
        """Return a private element's text, if its block was reserved by `creator`."""
        elements = (self._raw.get(one) for one in (private_creator(tag), tag))
        owner, value = (getattr(one, "value", None) or b"" for one in elements)
        owner, value = (v.decode("latin-1") if isinstance(v, bytes) else v for v in (owner, value))
        return str(value).strip(" \0") if str(owner).strip(" \0") == creator else ""

    def numbers(self, keyword: str, count: int) -> tuple[float, ...] | None:
        """Return `count` finite numbers from a decimal string, or None."""
        parts = self.raw(keyword).strip(b" \0").replace(b",", b".").split(b"\\")
        try:
            values = tuple(map(float, parts))
        except ValueError:
            return None
        return values if len(values) == count and all(map(math.isfinite, values)) else None

    def number(self, keyword: str) -> float | None:
        values = self.numbers(keyword, 1)
        return values[0] if values else None

    def integer(self, keyword: str) -> int | None:
        value = self.number(keyword)
        return None if value is None else int(value)

    def unsigned(self, keyword: str) -> int | None:
        """Return a binary value of 16 or 32 bits."""
        value = self.raw(keyword)
        code = {2: "H", 4: "L"}.get(len(value))
        return struct.unpack(self._order + code, value)[0] if code else None

    def double(self, keyword: str) -> float | None:
        """Return a binary floating-point value of 64 bits."""
        value = self.raw(keyword)
        return struct.unpack(self._order + "d", value)[0] if len(value) == 8 else None

    def items(self, keyword: str) -> list[Dataset]:
        """Return the items of a sequence."""
        tag = keyword_dict[keyword]
        if tag not in self._raw:
            return []
        owner = next(dataset for dataset in reversed(self._datasets) if tag in dataset)
        return list(owner[tag].value or ())


@dataclass
class Parsed:
    """The parsed parts of a file. After an error, it keeps the parts that were read before."""

    meta: Elements
    dataset: Dataset
    syntax: str = ""
    little_endian: bool = True
    deflated_from: int = 0
    size: int = 0  # Of the inflated stream, if it is deflated.
    pixel_offset: int = 0
    pixel_length: int = 0


def private_creator(tag: int) -> int:
    """Return the tag that names the owner of a private element's block."""
    return tag & 0xFFFF0000 | tag >> 8 & 0xFF


def looks_like_dicom(start: bytes) -> bool:
    """Tell a DICOM file, with or without a preamble, by its magic word or its first element."""
    little = start[:2] in (b"\x02\x00", b"\x08\x00") and start[3:4] == b"\x00"
    big = start[:3] == b"\x00\x08\x00" and start[4:6].isalpha()
    return b"DICM" in (start[:4], start[128:132]) or little or big


def parse_fast(start: bytes, tags: frozenset[int], into: Parsed) -> bool:
    """Parse the first bytes of a little-endian file, or return False to leave it to `parse`."""
    if start[128:132] != b"DICM":
        return False
    try:
        meta, position, _ = _walk(start, 132, _META_TAGS, implicit=False, end_tag=0x00030000)
        syntax = Elements(meta).text("TransferSyntaxUID")
        if syntax in (DeflatedExplicitVRLittleEndian, ExplicitVRBigEndian):
            return False
        implicit = start[position + 4 : position + 6] not in _VR_NAMES
        dataset, position, tag = _walk(start, position, tags, implicit=implicit)
        offset = position + (8 if implicit else 12)
        (length,) = _long_length(start, offset - 4)
    except (struct.error, KeyError, ValueError):
        return False
    if tag != _PIXEL_DATA or not (implicit or start[position + 4 : position + 6] in (b"OB", b"OW")):
        return False
    into.meta, into.syntax, into.dataset = Elements(meta), syntax, dataset
    into.pixel_offset, into.pixel_length = offset, length
    return True


def _walk(
    data: bytes, position: int, tags: frozenset[int], *, implicit: bool, end_tag: int = _PIXEL_DATA
) -> tuple[Dataset, int, int]:
    """Return the chosen elements, and the place and tag of the first from `end_tag` on."""
    found: dict = {}
    depth, previous, vr = 0, -1, None
    while True:
        group, element, code, length = _short_start(data, position)
        tag = group << 16 | element
        if not depth:
            if tag >= end_tag:
                return Dataset(found), position, tag
            if tag <= previous:
                raise ValueError("the tags are out of order")
            previous = tag
        position += 8
        if implicit or group == 0xFFFE:
            (length,) = _long_length(data, position - 4)
        elif (vr := _VR_NAMES[code]) in _LONG_VRS:
            (length,) = _long_length(data, position)
            position += 4
        is_wanted = not depth and tag in tags
        if length == UNDEFINED_LENGTH:
            if is_wanted:
                raise ValueError("a chosen sequence has no stated length")
            depth += group != 0xFFFE
            continue
        if is_wanted:
            value = data[position : position + length]
            found[tag] = RawDataElement(BaseTag(tag), vr, length, value, position, implicit, True)
        elif tag == _SEQUENCE_END:
            depth -= 1
        position += length


def parse(stream: IO[bytes], tags: frozenset[int], into: Parsed) -> None:
    """Read `tags` and the place of the pixel data. Damage raises whatever pydicom raises."""
    start = stream.read(132)
    stream.seek(132 if start[128:] == b"DICM" else 4 if start[:4] == b"DICM" else 0)
    meta = read_dataset(
        cast(BinaryIO, stream), False, True, stop_when=lambda tag, vr, length: tag >> 16 != 2
    )
    into.meta = Elements(meta)
    into.syntax = into.meta.text("TransferSyntaxUID")
    if into.syntax == DeflatedExplicitVRLittleEndian:
        into.deflated_from = stream.tell()
        stream = inflate(stream)
        into.size = len(stream.getvalue())
    position = stream.tell()
    first = stream.read(6)
    stream.seek(position)
    into.little_endian = not (into.syntax == ExplicitVRBigEndian or first[:2] == b"\x00\x08")

    def at_pixels(tag: int, vr: str | None, length: int) -> bool:
        if int(tag) != _PIXEL_DATA:
            return False
        into.pixel_offset, into.pixel_length = stream.tell(), length
        return True

    # Files often name one kind of VR and use the other, so the bytes decide.
    implicit = not (first[4:].isalpha() and first[4:].isupper())
    into.dataset = read_dataset(
        cast(BinaryIO, stream),
        implicit,
        into.little_endian,
        stop_when=at_pixels,
        specific_tags=list(tags),
    )


def inflate(stream: IO[bytes]) -> io.BytesIO:
    """Return the rest of a stream in the deflated transfer syntax, unpacked."""
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    data = inflater.decompress(stream.read(), limits.MAX_INFLATED_BYTES)
    if inflater.unconsumed_tail:
        limit = limits.MAX_INFLATED_BYTES >> 30
        raise ImageError(f"it inflates past the limit of {limit} GiB", Reason.TOO_LARGE)
    return io.BytesIO(data)
