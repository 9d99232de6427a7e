"""Computing a report and writing its files."""

import base64
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from mmrnet.codes import Caution
from mmrnet.errors import RunError
from mmrnet.report import prose, tables
from mmrnet.report.canvas import files_of, house_style, save
from mmrnet.report.cells import Number, Table
from mmrnet.report.facts import RunFacts
from mmrnet.report.sections import Part, Picture, sections
from mmrnet.report.workbook import write_workbook
from mmrnet.stats import Analysis, summarise
from mmrnet.storage import atomic_write, safe_name, write_json
from mmrnet.tables import Predictions

REPORT_FILES = ("metrics.json", "report.html", "tables.xlsx")


@house_style()
def render(
    predictions: Predictions,
    folder: Path,
    *,
    analysis: Analysis,
    facts: RunFacts,
    overwrite: bool,
    cells: pd.DataFrame | None = None,
) -> None:
    """Write `report.html`, `metrics.json`, `tables.xlsx` and `figures/`.

    None of them holds a patient's id. An earlier report is replaced. Any other file of one of
    these names is a `RunError`, unless `overwrite` is set. `cells` are as for `summarise`.
    """
    exclusions = Counter(facts.excluded) + predictions.excluded
    analysis = replace(analysis, view_groups=facts.view_groups)
    metrics = summarise(predictions, analysis, cells) | {
        "audit": list(facts.audit),
        "exclusions": dict(exclusions),
        "warnings": list(facts.warnings),
        "warning_codes": list(facts.warning_codes),
        "notes": [*facts.notes, *predictions.notes],
    }
    known = {"corrections", "odds_ratios", "development_without_reading"}
    known |= {"acquisition", "learning_curve", "preprocessing"}
    metrics |= facts.model_dump(include=known, exclude_defaults=True)
    metrics["summary"] = prose.summary(metrics, facts)
    shown = metrics
    has_own_cut_off = analysis.threshold is not None or analysis.band
    if Caution.NO_SIGNAL in facts.warning_codes and not has_own_cut_off:
        # A sensitivity on the page would be read as that of calls which the model never makes.
        shown = metrics | summarise(predictions, replace(analysis, cut_offs=False), cells)
    content = sections(predictions, shown, facts)
    title, sheet = prose.title(metrics), tables.flow(metrics)
    publish(metrics, content, folder, title=title, kind="cohorts", sheet=sheet, overwrite=overwrite)


def publish(
    metrics: dict[str, Any],
    content: Mapping[str, Sequence[Part]],
    folder: Path,
    *,
    title: str,
    kind: str,
    sheet: Table | None = None,
    overwrite: bool,
) -> None:
    """Write any report's files, within `house_style`, and list its figures in `metrics`.

    `kind` is a key of `metrics` by which an earlier report of the same kind is known. `sheet` is
    for the workbook alone. Empty parts are left out, and so are sections without any other.
    """
    content = {name: [*filter(None, own)] for name, own in content.items() if any(own)}
    earlier = _earlier_files(folder, kind)
    parts = [part for section in content.values() for part in section]
    figures = {one.name: one.figure for one in parts if isinstance(one, Picture) and one.figure}
    written = _report_files(folder, figures)
    foreign = sorted(file for file in written - earlier if file.exists())
    if foreign and not overwrite:
        raise RunError(
            f"{foreign[0]} is not part of an earlier report, and would be replaced. "
            "Choose another --out, or add --overwrite."
        )
    drawings = {
        name: base64.b64encode(save(figure, folder / "figures" / name)).decode()
        for name, figure in figures.items()
    }
    metrics["figures"] = list(drawings)
    for file in earlier - written:  # It would pass for one of this report's.
        file.unlink(missing_ok=True)
    sheets = [part for part in (*parts, sheet) if isinstance(part, Table)]
    write_workbook(sheets, [title, *metrics["warnings"]], folder / "tables.xlsx")

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.tests |= {
        "table": lambda part: isinstance(part, Table),
        "figure": lambda cell: isinstance(cell, Number),
    }
    template = environment.from_string((files(__package__) / "page.html").read_text("utf-8"))
    page = template.render(title=title, metrics=metrics, sections=content, drawings=drawings)
    with atomic_write(folder / "report.html") as draft:
        draft.write_text(page, encoding="utf-8")
    write_json(metrics, folder / "metrics.json")


def _report_files(folder: Path, figures: Iterable[str]) -> set[Path]:
    # The names may come from a file, and must not lead out of the folder.
    stems = (folder / "figures" / safe_name(name) for name in figures)
    return {folder / name for name in REPORT_FILES}.union(*map(files_of, stems))


def _earlier_files(folder: Path, kind: str) -> set[Path]:
    """Return the files of the report that the folder holds, if it holds one of this kind."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        metrics = json.loads((folder / "metrics.json").read_bytes())
        if kind in metrics:
            return _report_files(folder, metrics["figures"])
    return set()
