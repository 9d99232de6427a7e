"""A CSV file that only grows, and that several processes and a spreadsheet may share."""

import csv
import datetime
import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from mmrnet.errors import TableError
from mmrnet.storage import atomic_write
from mmrnet.tables.messages import listed
from mmrnet.tables.reading import parse_table
from mmrnet.tables.writing import escape

_TIME = re.compile(rb"\d\d:\d\d:\d\d\.\d{3}[+-]\d\d:\d\d")
_BYTE_ORDER_MARK = "\ufeff".encode()  # It tells Excel that the file is UTF-8.
_LOCK_WAIT_S = 30

Rows = dict[int, dict[str, str]]


class Journal:
    """Rows of text under `columns`. The last of these is `time`, which shows that a row is whole.

    A last line that a kill cut short was never confirmed to anyone, and is left out.
    """

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self._path, self._columns = path, list(columns)
        self._stamp: tuple[int, ...] | None = None
        self._is_in_own_form, self._order = False, self._columns

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other writers out. The lock ends with the process, however that ends."""
        try:
            with FileLock(self._path.with_name(f".{self._path.name}.lock"), _LOCK_WAIT_S):
                yield
        except OSError as error:
            raise TableError(
                f"{self._path} cannot be written: {error.strerror or 'it is locked'}. Close it in "
                "any other program, and check that its folder can be written to and has room."
            ) from error

    @contextmanager
    def changed_rows(self) -> Iterator[Rows | None]:
        """Yield all rows by number, or None if the file is as it was when a block last ended."""
        stamp = self._current_stamp()
        if stamp == self._stamp:
            yield None
            return
        self._stamp = None
        yield self._read()
        self._stamp = stamp

    def append(self, cells: Mapping[str, str]) -> dict[str, str]:
        """Put a row on the disk, and return it with its time.

        Call this within `locked`, after `changed_rows`.
        """
        now = datetime.datetime.now().astimezone().isoformat(timespec="milliseconds")
        row = {name: re.sub(r"[\r\n\0]", " ", text) for name, text in cells.items()} | {"time": now}
        if not self._is_in_own_form:
            self._rewrite(list(self._read().values()))
        with self._path.open("ab") as stream:
            _write(stream, _lines([[row.get(name, "") for name in self._order]]))
        self._stamp = self._current_stamp()
        return row

    def _current_stamp(self) -> tuple[int, ...]:
        if not self._path.exists():
            return ()
        status = self._path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _read(self) -> Rows:
        try:
            data = self._path.read_bytes() if self._path.exists() else b""
        except OSError as error:
            raise TableError(f"{self._path} cannot be read: {error.strerror}.") from error
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        whole = data[:end] if end and not _TIME.search(data[end:]) else data
        self._is_in_own_form = False
        if not whole.removeprefix(_BYTE_ORDER_MARK).strip():
            return {}
        table = parse_table(whole, self._path, expect=self._columns)
        if absent := [name for name in self._columns if name not in table]:
            raise TableError(f"{self._path} has lost the column(s) {listed(absent)}. Restore them.")
        self._order = list(dict.fromkeys([*self._columns, *table.columns]))
        self._is_in_own_form = end == len(data) and data.startswith(_header(self._order))
        return dict(zip(table.index.tolist(), table.to_dict("records"), strict=True))

    def _rewrite(self, rows: Sequence[Mapping[str, str]]) -> None:
        """Start the file, or bring back its form after a kill or a spreadsheet's other dialect."""
        lines = _lines([row[name] for name in self._order] for row in rows)
        with atomic_write(self._path) as draft, draft.open("wb") as stream:
            _write(stream, _header(self._order) + lines)
        folder = os.open(self._path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
        self._is_in_own_form = True


def _header(columns: Iterable[str]) -> bytes:
    return _BYTE_ORDER_MARK + _lines([columns])


def _lines(rows: Iterable[Iterable[str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(escape, row) for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def _write(stream: io.BufferedWriter, data: bytes) -> None:
    stream.write(data)
    stream.flush()
    os.fsync(stream.fileno())
