"""A report from anyone's table of predictions, or from a run's."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from mmrnet.errors import RunError, TableError
from mmrnet.migration import with_warning_codes
from mmrnet.report import REPORT_FILES, RunFacts, render
from mmrnet.report.facts import model_warnings
from mmrnet.stats import Analysis, Band, Targets, levels_of
from mmrnet.tables import (
    TRAIN,
    TableSource,
    as_predictions,
    default_facts,
    default_subgroups,
    find_column,
    optional_column,
    read_table,
    table_path,
)
from mmrnet.tables.columns import key
from mmrnet.workflows.run_folder import PREDICTIONS, RECORD, SPLITS, Run, read_record


def write_report(
    table: TableSource,
    out: str | os.PathLike[str],
    *,
    label: str | None = None,
    scores: Sequence[str] = (),
    patient_id: str | None = None,
    positive: str | None = None,
    subgroups: Sequence[str] = (),
    threshold: float | None = None,
    band: tuple[float, float] | None = None,
    targets: Targets | None = None,
    prevalences: Sequence[float] = (),
    precisions: Sequence[float] = (),
    overwrite: bool = False,
) -> Run:
    """Write `report.html`, `metrics.json`, `tables.xlsx` and `figures/` from a table.

    A run's `predictions.csv`, read in its folder, brings the run's model card and methods along.
    The run's folder stands for that file.

    Parameters
    ----------
    label, scores, patient_id
        Columns, where their headers do not show them. The first score is the main one.
    subgroups
        Columns beside the default ones, as `"age"`, or `"age=50,70"` to cut numbers there.
    threshold, band
        One cut-off, and a pair of them, in place of the table's own.
    targets
        Fit the double threshold for these, in place of the table's own.
    prevalences
        At which to give PPV and NPV.
    precisions
        Half-widths of 95% intervals, for which to give the number of test patients needed.
    overwrite
        Replace a run's own report, or files of these names that no earlier report wrote.
    """
    if table_path(table).is_dir():
        table = table_path(table) / PREDICTIONS
    source, folder = table_path(table), Path(out)
    refuse_run_folder(folder, overwrite=overwrite)
    if source.resolve() in [(folder / name).resolve() for name in REPORT_FILES]:
        raise RunError(f"The report would replace {source}. Choose another --out.")
    frame = read_table(table, expect=[label or "label", *(scores or ["probability", "score"])])
    record, facts = read_record(source.parent / RECORD), RunFacts()
    is_the_runs = "model" in frame and set(frame["model"]) <= set(record.get("models", ()))
    if is_the_runs and not (label or scores or positive):
        facts = RunFacts.model_validate(record["facts"])
    elif not frame.empty:
        stored = frame.iloc[0].filter(["warnings", "warning_codes"])
        row = with_warning_codes({name: cell.split(" | ") for name, cell in stored.items()})
        facts = RunFacts(**model_warnings(row["warning_codes"]))
    if targets:
        frame = frame.drop(columns=["band_low", "band_high"], errors="ignore")
    analysis = Analysis(
        subgroups=parse_subgroups(subgroups),
        threshold=threshold,
        band=Band(low=band[0], high=band[1]) if band else None,
        targets=targets or facts.targets,
        prevalences=prevalences or Analysis.prevalences,
        precisions=precisions or Analysis.precisions,
    )
    columns = {"label": label, "scores": scores, "patient_id": patient_id, "positive": positive}
    roles = read_roles(source.parent) if facts.card else None
    render_table(frame, roles, folder, analysis, facts, overwrite=overwrite, **columns)
    return Run(folder)


def refuse_run_folder(folder: Path, *, overwrite: bool) -> None:
    """Raise `RunError` if a report would replace that of `train` or `evaluate` unasked."""
    if read_record(folder / RECORD) and not overwrite:
        raise RunError(f"{folder} holds a run's report. Choose another --out, or add --overwrite.")


def read_roles(run: Path) -> pd.DataFrame | None:
    """Return a run's `splits.csv`, which only `train` writes."""
    return read_table(run / SPLITS) if (run / SPLITS).exists() else None


def parse_subgroups(subgroups: Iterable[str]) -> dict[str, tuple[float, ...]]:
    """Return the cut points of each column.

    Examples
    --------
    >>> parse_subgroups(["sex", "age=50,70", "stage (1=early)"])
    {'sex': (), 'age': (50.0, 70.0), 'stage (1=early)': ()}
    """
    parsed: dict[str, tuple[float, ...]] = {}
    for text in subgroups:
        column, _, cuts = text.rpartition("=")
        points = pd.to_numeric(pd.Series(cuts.split(",")), errors="coerce").astype(float)
        has_cuts = column and points.abs().lt(float("inf")).all()
        column, own = (column, tuple(points.tolist())) if has_cuts else (text, ())
        if any(key(other) == key(column) and {*parsed[other]} != {*own} for other in parsed):
            raise RunError(
                f"The subgroup {column!r} is given twice, with different cuts. Give --subgroup "
                "once for each column, with all of its cuts, as in age=50,70."
            )
        parsed[column] = own
    return parsed


def render_table(
    frame: pd.DataFrame,
    roles: pd.DataFrame | None,
    folder: Path,
    analysis: Analysis,
    facts: RunFacts,
    *,
    overwrite: bool,
    **columns: Any,
) -> None:
    """Write the report of a table of predictions. `roles` is a run's `splits.csv`, if any."""
    asked = {find_column(frame, name): cuts for name, cuts in analysis.subgroups.items()}
    by = analysis.targets.by and find_column(frame, analysis.targets.by)
    development = None if roles is None else _development(roles, frame)
    if development is not None:
        attrs, frame = frame.attrs, pd.concat([development, frame]).fillna("")
        frame.attrs = attrs
    usable, notes = [], []
    for name in default_facts(frame.columns):
        try:
            if name not in asked and (frame[name] != "").any():
                levels_of(frame[name])
                usable.append(name)
        except TableError:
            notes.append(f"{name!r} is left out: it is neither numbers nor a few categories.")
    named = list(dict.fromkeys([*asked, *usable, *([by] if by else [])]))
    predictions = as_predictions(frame, facts=named, classes=facts.classes, **columns)
    render(
        replace(
            predictions,
            notes=(*(() if facts.card else predictions.notes), *notes),
            unscored_split=None if development is None else TRAIN,
        ),
        folder,
        analysis=replace(
            analysis,
            subgroups=asked | dict.fromkeys(default_subgroups(usable), ()),
            targets=analysis.targets.model_copy(update={"by": by}),
        ),
        facts=facts,
        overwrite=overwrite,
        # A run's further columns belong to its own probability, and to no other score.
        cells=frame if predictions.scores.columns[0] == "probability" else None,
    )


def _development(roles: pd.DataFrame, tested: pd.DataFrame) -> pd.DataFrame | None:
    """Return the patients of a run who were not tested, as rows without a score."""
    untested = roles[roles["split"] == TRAIN]
    if untested.empty or (tested["split"] == TRAIN).any():
        return None
    shared = [name for name in untested if optional_column(tested, name)]
    return untested[shared].set_axis(-1 - untested.index)
