"""The output folder of a run: locking it, resuming in it, and never overwriting other work."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from mmrnet.errors import RunError
from mmrnet.migration import rename_moment_files, with_warning_codes
from mmrnet.storage import write_json
from mmrnet.tables import Classes, Cohort, read_cohort, read_table

FORMAT_VERSION = 2
RECORD = "run.json"
METRICS = "metrics.json"
PREDICTIONS = "predictions.csv"
SPLITS = "splits.csv"
WORK = "unfinished"
_STARTED = "started.json"
# The file by which a folder shows that it is ours to replace.
_MARKS = {WORK: (_STARTED,), "model": ("model.json", "fused.json")}
_TEXT_COLUMNS = ("patient_id", "site", "split", "path", "call", "model")


@dataclass(frozen=True)
class Run:
    """The folder that `train`, `evaluate` or `report` wrote."""

    folder: Path

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of `metrics.json`."""
        return json.loads((self.folder / METRICS).read_bytes())

    @property
    def predictions(self) -> pd.DataFrame:
        """The content of `predictions.csv`, with ids as text and blank cells as missing values."""
        if not (self.folder / PREDICTIONS).is_file():
            raise RunError(f"{self.folder} has no {PREDICTIONS}. 'train' and 'evaluate' write one.")
        table = read_table(self.folder / PREDICTIONS).reset_index(drop=True)
        table = table.mask(table == "")
        for name in table.columns.difference(_TEXT_COLUMNS):
            is_whole = {*map(str.isdecimal, table[name].dropna())} == {True}
            with suppress(ValueError, TypeError):  # It is not a column of numbers.
                table[name] = table[name].astype(float).astype("Int64" if is_whole else float)
        return table.astype({"label": int})


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out of a folder. The lock ends with the process, however that ends."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise RunError(f"Another run is writing to {folder}. Choose another --out.") from None
    with lock:
        yield


def read_record(file: Path) -> dict[str, Any]:
    """Return what a run wrote in a file, or nothing if that is absent or someone else's."""
    with suppress(OSError, ValueError):
        record = json.loads(file.read_bytes())
        if isinstance(record, dict) and {"format_version", "key"} <= record.keys():
            if record["format_version"] not in range(1, FORMAT_VERSION + 1):
                raise RunError(
                    f"{file} has format version {record['format_version']}, and this mmrnet reads "
                    f"up to version {FORMAT_VERSION}. Upgrade mmrnet."
                )
            if "facts" in record:
                record["facts"] = with_warning_codes(record["facts"])
            return record
    return {}


def source_record(cohort: Cohort, run: Path) -> dict[str, object] | None:
    """Return where a run's table lies, as seen from the run, and how its labels were read."""
    table, label, positive = cohort.source
    if not table.is_file():  # It was a DataFrame.
        return None
    path = os.path.relpath(table.absolute().parent.resolve() / table.name, run.resolve())
    return {"path": path, "label": list(label), "positive": positive}


def record_source(cohort: Cohort, run: Path) -> None:
    """Tell a finished run where its table is now."""
    source = source_record(cohort, run)
    record = json.loads((run / RECORD).read_bytes())
    if source and record.get("cohort") != source:
        write_json(record | {"cohort": source}, run / RECORD)


def cohort_of(run: Path) -> Path:
    """Return the cohort table that `train` or `evaluate` made a run folder from.

    Raises
    ------
    RunError
        If the run is unfinished or does not name its table, or the table is no longer there.
    """
    record, remedy = _finished(run), "Give the table's present path as --cohort."
    if not record.get("cohort"):
        raise RunError(f"{run} does not say which cohort table it was made from. {remedy}")
    table = Path(os.path.normpath(run.resolve() / record["cohort"]["path"]))
    if not table.is_file():
        raise RunError(f"The cohort table of {run} is no longer at {table}. {remedy}")
    return table


def _finished(run: Path) -> dict[str, Any]:
    if not (record := read_record(run / RECORD)):
        raise RunError(f"{run} is not a finished run. Give the --out of 'train' or 'evaluate'.")
    return record


def read_cohort_of(run: Path, table: Path | None = None) -> Cohort:
    """Read a run's cohort table as the run did, but without applying its corrections.

    `table` is where it lies now, if the run does not know that.
    """
    record = _finished(run)
    source = record.get("cohort") or {}
    return read_cohort(
        table or cohort_of(run),
        label=source.get("label", ()),
        positive=source.get("positive"),
        classes=Classes(**record["facts"]["classes"]),
        corrected=False,
    )


def claim(folder: Path, key: str, outputs: Sequence[str], *, overwrite: bool) -> bool:
    """Make `folder` the home of the work named by `key`. Return whether it is already finished.

    Unfinished work with the same key is kept, to be resumed. Other work is an error, unless
    `overwrite` is given or it never got as far as saving anything. Earlier `outputs` stay until
    the new ones replace them.
    """
    work = folder / WORK
    if read_record(work / _STARTED).get("key") == key:
        rename_moment_files(work)
        return False
    present = [name for name in (RECORD, *outputs, WORK) if (folder / name).exists()]
    for name in _MARKS.keys() & present:
        own = folder / name
        is_ours = any((own / mark).is_file() for mark in _MARKS[name])
        if not is_ours and (own.is_file() or any(own.iterdir())):
            raise RunError(f"{own} was not made by mmrnet. Choose another --out.")
    if not overwrite:
        same = read_record(folder / RECORD).get("key") == key
        if same and set(outputs) <= set(present):
            return True
        if any(work.glob("*/*")) or (not same and set(present) - {WORK}):
            raise RunError(
                f"{folder} holds other work ({', '.join(present)}): the recipe, model or patients "
                "differ. Choose another --out, or add --overwrite to replace it."
            )
    shutil.rmtree(work, ignore_errors=True)
    write_json({"format_version": FORMAT_VERSION, "key": key}, work / _STARTED)
    return False


@contextmanager
def finish(folder: Path, key: str, facts: Mapping[str, object]) -> Iterator[None]:
    """Surround the writing of the outputs, so that the folder counts as finished only after it."""
    (folder / RECORD).unlink(missing_ok=True)
    yield
    write_json({"format_version": FORMAT_VERSION, "key": key, **facts}, folder / RECORD)
    shutil.rmtree(folder / WORK)
