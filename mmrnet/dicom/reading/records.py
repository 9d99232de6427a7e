"""What is known of one file before its pixels are read, and its form as JSON."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mmrnet.dicom.reading.files import Skipped, Source
from mmrnet.dicom.reading.header import (
    Frame,
    Header,
    PixelFormat,
    SeriesTags,
    StudyTags,
    interned,
    read_header,
)

Record = Header | Skipped | Source  # A bare source is a NIfTI, NRRD or MHA file.


def read_record(file: Source | Skipped) -> Record:
    return file if isinstance(file, Skipped) or file.is_volume_file else read_header(file)


def record_version() -> str:
    """Return a digest of the code that makes records, so that no change to it is overlooked."""
    code = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(code).hexdigest()[:16]


def encode_files(files: Iterable[Source | Skipped]) -> list[bytes]:
    """Read the record of each file, and return it as JSON without the file's path."""
    return [
        json.dumps(_to_json(read_record(file)), separators=(",", ":")).encode() for file in files
    ]


def _to_json(record: Record) -> object:
    if isinstance(record, Header):
        return record.study, record.series, [frame[1:] for frame in record.frames]
    if isinstance(record, Skipped):
        return {name: text for name, text in record._asdict().items() if text and name != "source"}
    return None


def decode(source: Source, text: bytes) -> Record:
    """Return the record of `source` from its JSON."""
    plain = json.loads(text.decode())
    if plain is None:
        return source
    if isinstance(plain, dict):
        return Skipped(source, **plain)
    study, series, frames = plain
    return Header(
        source,
        interned(StudyTags(*study)),
        interned(SeriesTags(*series)),
        tuple(_frame(source, *frame) for frame in frames),
    )


def _frame(source: Source, number: int, offset: int, start: int, layout: list, *rest: Any) -> Frame:
    values: list[Any] = [tuple(value) if type(value) is list else value for value in rest]
    shared = interned(PixelFormat._make([*layout[:-1], tuple(layout[-1])]))
    return Frame(source, number, offset, start, shared, *values)
