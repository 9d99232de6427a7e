"""List the files under a path and open them. Zip members are read in place, never unpacked."""

import os
import zipfile
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import IO, NamedTuple

from mmrnet.dicom import limits
from mmrnet.errors import ImageError


class Source(NamedTuple):
    """A file on disk, or a member of the zip file at `path`."""

    path: str
    member: str = ""
    size: int = 0

    def __str__(self) -> str:
        return f"{self.path}/{self.member}" if self.member else self.path

    @property
    def folder(self) -> str:
        return str(self).replace(os.sep, "/").rpartition("/")[0]

    @property
    def name(self) -> str:
        return str(self)[len(self.folder) :].lstrip("/\\")

    def open(self) -> IO[bytes]:
        if self.member:
            return _archive(self.path).open(self.member)
        return open(self.path, "rb")  # noqa: PTH123


class Skipped(NamedTuple):
    """A file that gave no header. `damage` is empty unless it looks like a broken image file."""

    source: Source
    damage: str = ""
    series_uid: str = ""
    sop_uid: str = ""


def brief(error: BaseException) -> str:
    """Return a library's error as part of a one-line message."""
    return " ".join(str(error).split())[:160] or type(error).__name__


def list_files(path: Path) -> Iterator[Source | Skipped]:
    """Yield every file under `path` once, in a stable order. A DICOMDIR stands for its folder."""
    if not path.exists():
        raise ImageError(f"{path} does not exist. Give a folder, a zip or an image file.")
    if path.is_dir():
        found = _walk(path)
    elif path.name.upper() == "DICOMDIR":
        found = _walk(path.parent)
    elif not path.is_file():
        raise ImageError(f"{path} is not a regular file. Give a folder, a zip or an image file.")
    else:
        found = _expand(Source(str(path), size=path.stat().st_size), sniff=True)
    for count, item in enumerate(found, 1):
        if count > limits.MAX_FILES:
            raise ImageError(
                f"{path} holds more than {limits.MAX_FILES:,} files. Give one of its folders."
            )
        yield item


def _walk(root: Path) -> Iterator[Source | Skipped]:
    seen: set[str] = set()
    pending = [str(root)]
    while pending:
        folder = pending.pop()
        real = os.path.realpath(folder)
        if real in seen:
            continue
        seen.add(real)
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            yield Skipped(Source(folder), f"cannot be listed ({error.strerror})")
            continue
        for entry in entries:
            try:
                if entry.is_dir():
                    # A link to a folder above would bring in other patients' studies.
                    if not (entry.is_symlink() and _lies_above(entry.path, real)):
                        pending.append(entry.path)
                elif entry.is_file():
                    yield from _expand(Source(entry.path, size=entry.stat().st_size))
                else:
                    yield Skipped(Source(entry.path))
            except OSError:
                yield Skipped(Source(entry.path))


def _lies_above(link: str, folder: str) -> bool:
    return Path(folder).is_relative_to(os.path.realpath(link))


def _expand(file: Source, *, sniff: bool = False) -> Iterator[Source | Skipped]:
    """Yield the file, or its members if it is a zip."""
    try:
        if not (file.path.lower().endswith(".zip") or (sniff and _starts_like_zip(file))):
            yield file
            return
        members = [member for member in _archive(file.path).infolist() if not member.is_dir()]
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile) as error:
        yield Skipped(file, f"cannot be opened ({brief(error)})")
        return
    unpacked = sum(member.file_size for member in members)
    if unpacked > limits.MAX_ZIP_BYTES:
        limit = limits.MAX_ZIP_BYTES >> 30
        yield Skipped(file, f"unpacks to {unpacked >> 30} GiB, over the limit of {limit} GiB")
    elif any(member.flag_bits & 1 for member in members):
        yield Skipped(file, "is protected by a password")
    else:
        for member in sorted(members, key=lambda member: member.filename):
            yield Source(file.path, member.filename, member.file_size)


def _starts_like_zip(file: Source) -> bool:
    with file.open() as stream:
        return stream.read(4) == b"PK\x03\x04"


def _archive(path: str) -> zipfile.ZipFile:
    status = Path(path).stat()
    return _opened_archive(path, status.st_mtime_ns, status.st_size, os.getpid())


@lru_cache(maxsize=4)
def _opened_archive(path: str, *version: int) -> zipfile.ZipFile:
    """Parse a zip's directory once for each version of the file, and never across a fork."""
    return zipfile.ZipFile(path)
