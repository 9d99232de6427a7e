"""Tell which parts of an archive have changed, without opening a file."""

import os
import stat
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mmrnet.storage import digest


class Part(NamedTuple):
    """All under one folder at the top of an archive, or the files that lie at the top itself.

    `folders` has a stamp for each folder, which changes with any file directly in it.
    """

    folders: dict[str, str]
    files: int
    changed_ns: int


def scan_parts(root: Path, only: set[Path] | None = None) -> dict[Path, Part]:
    """Return the parts of an archive that hold files, or those among `only`."""
    if not root.is_dir():
        status = root.stat()
        return {root: Part({str(root): digest(_facts(status))}, 1, status.st_ctime_ns)}
    top, real_root = str(root), root.resolve()
    folders: dict[str, dict[str, str]] = defaultdict(dict)
    counts: dict[str, int] = defaultdict(int)
    times: dict[str, int] = defaultdict(int)
    seen = set()
    pending = [(top, top)]
    while pending:
        folder, part = pending.pop()
        files = []
        with suppress(OSError):  # It has gone, or may not be listed.
            status = os.stat(folder)  # noqa: PTH116
            if (identity := (part, status.st_dev, status.st_ino)) in seen:
                continue
            seen.add(identity)
            for entry in list(os.scandir(folder)):
                with suppress(OSError):
                    status = entry.stat()
                    if not stat.S_ISDIR(status.st_mode):
                        files.append((entry.name, *_facts(status)))
                    elif not (entry.is_symlink() and _leads_above(entry.path, real_root)):
                        own = entry.path if folder == top else part
                        if only is None or folder != top or Path(own) in only:
                            pending.append((entry.path, own))
        if files:
            folders[part][folder] = digest(sorted(files))
            counts[part] += len(files)
            times[part] = max(times[part], *(file[-1] for file in files))
    return {Path(part): Part(folders[part], counts[part], times[part]) for part in sorted(folders)}


def part_of(path: Path, root: Path) -> Path:
    """Return the part that holds a path within the archive."""
    top = root.joinpath(*path.relative_to(root).parts[:1])
    return top if top.is_dir() else root


def _facts(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _leads_above(link: str, real_root: Path) -> bool:
    return real_root.is_relative_to(os.path.realpath(link))
