"""List the files under a path and open them. Zip members are read in place, never unpacked."""

import os
import stat
import time
import zipfile
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import IO, NamedTuple

from mmrnet.codes import Reason
from mmrnet.dicom.reading import limits
from mmrnet.errors import ImageError

NIFTI_ENDINGS = (".nii", ".nii.gz")
VOLUME_ENDINGS = (*NIFTI_ENDINGS, ".nrrd", ".nhdr", ".mha", ".mhd")
_CLOCK_TICK_NS = 20_000_000


class Source(NamedTuple):
    """A file on disk, or a member of the zip file at `path`."""

    path: str
    member: str = ""
    size: int = 0
    stamp: int = 0  # Changes with the size and the times of the file on disk.

    def __str__(self) -> str:
        return f"{self.path}/{self.member}" if self.member else self.path

    @property
    def folder(self) -> str:
        return str(self).replace(os.sep, "/").rpartition("/")[0]

    @property
    def name(self) -> str:
        return str(self)[len(self.folder) :].lstrip("/\\")

    @property
    def is_volume_file(self) -> bool:
        """Whether it is named as a NIfTI, NRRD or MHA file. Only NIfTI is read from a zip."""
        name = self.name.lower()
        endings = NIFTI_ENDINGS if self.member else VOLUME_ENDINGS
        return name.endswith(endings) and not name.startswith(".")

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
    is_too_large: bool = False

    @property
    def code(self) -> Reason:
        return Reason.TOO_LARGE if self.is_too_large else Reason.UNREADABLE


def brief(error: BaseException) -> str:
    """Return a library's error as part of a one-line message."""
    return " ".join(str(error).split())[:160] or type(error).__name__


def stamp_of(path: str) -> int:
    """Return the present `Source.stamp` of a file or folder, or 0 if it is gone."""
    try:
        return _stamp(os.stat(path))  # noqa: PTH116
    except OSError:
        return 0


def _stamp(status: os.stat_result) -> int:
    return hash((status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def list_files(path: Path, stamps: dict[str, int | None]) -> Iterator[Source | Skipped]:
    """Yield every file under `path` once, in a stable order. A DICOMDIR stands for its folder.

    `stamps` receives the stamp of each folder and zip, or None if it is too fresh to rely on.
    """
    if not path.is_dir() and not path.is_file():
        fault = "is not a regular file" if path.exists() else "does not exist"
        raise ImageError(
            f"{path} {fault}. Give a folder, a zip or an image file.", Reason.NOT_FOUND
        )
    if path.is_dir():
        found = _walk(path, stamps)
    elif path.name.upper() == "DICOMDIR":
        found = _walk(path.parent, stamps)
    else:
        found = _expand(str(path), path.stat(), stamps, sniff=True)
    for count, item in enumerate(found, 1):
        if count > limits.MAX_FILES:
            raise ImageError(
                f"{path} holds more than {limits.MAX_FILES:,} files. Give one of its folders.",
                Reason.TOO_LARGE,
            )
        yield item


def _walk(root: Path, stamps: dict[str, int | None]) -> Iterator[Source | Skipped]:
    seen: set[str] = set()
    pending = [str(root)]
    while pending:
        folder = pending.pop()
        real = os.path.realpath(folder)
        if real in seen:
            continue
        seen.add(real)
        try:
            status = Path(folder).stat()
            is_fresh = abs(time.time_ns() - status.st_mtime_ns) < _CLOCK_TICK_NS
            stamps[folder] = None if is_fresh else _stamp(status)
            names = sorted(os.listdir(folder))  # noqa: PTH208
        except OSError as error:
            yield Skipped(Source(folder), f"cannot be listed ({error.strerror})")
            continue
        start = folder.rstrip(os.sep) + os.sep
        for name in names:  # Plain text, as `Path` objects would double the time.
            entry = start + name
            try:
                status = os.stat(entry)  # noqa: PTH116
                if stat.S_ISDIR(status.st_mode):
                    # A link to a folder above would bring in other patients' studies.
                    if not (Path(entry).is_symlink() and _lies_above(entry, real)):
                        pending.append(entry)
                elif stat.S_ISREG(status.st_mode):
                    yield from _expand(entry, status, stamps)
                else:
                    yield Skipped(Source(entry))
            except OSError:
                yield Skipped(Source(entry))


def _lies_above(link: str, folder: str) -> bool:
    return Path(folder).is_relative_to(os.path.realpath(link))


def _expand(
    path: str, status: os.stat_result, stamps: dict[str, int | None], *, sniff: bool = False
) -> Iterator[Source | Skipped]:
    """Yield the file, or its members if it is a zip."""
    file = Source(path, "", status.st_size, _stamp(status))
    try:
        if not (file.path.lower().endswith(".zip") or (sniff and _starts_like_zip(file))):
            yield file
            return
        stamps[path] = file.stamp
        members = [member for member in _archive(file.path).infolist() if not member.is_dir()]
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile) as error:
        yield Skipped(file, f"cannot be opened ({brief(error)})")
        return
    unpacked = sum(member.file_size for member in members)
    if unpacked > limits.MAX_ZIP_BYTES:
        sizes = f"{unpacked >> 30} GiB, over the limit of {limits.MAX_ZIP_BYTES >> 30} GiB"
        yield Skipped(file, f"unpacks to {sizes}", is_too_large=True)
    elif any(member.flag_bits & 1 for member in members):
        yield Skipped(file, "is protected by a password")
    else:
        for member in sorted(members, key=lambda member: member.filename):
            yield Source(file.path, member.filename, member.file_size, file.stamp)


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
