"""Computing a report and writing its files."""

import base64
import json
from collections import Counter
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from mmrnet.report import prose, tables
from mmrnet.report.canvas import house_style, save
from mmrnet.report.cells import Number, Table
from mmrnet.report.facts import RunFacts
from mmrnet.report.sections import Picture, sections
from mmrnet.report.workbook import write_workbook
from mmrnet.stats import Analysis, summarise
from mmrnet.storage import whole, write_json
from mmrnet.tables import Predictions

REPORT_FILES = ("metrics.json", "report.html", "tables.xlsx")


def render(
    predictions: Predictions, folder: Path, *, analysis: Analysis, facts: RunFacts
) -> dict[str, Any]:
    """Write `report.html`, `metrics.json`, `tables.xlsx` and `figures/`, and return the metrics.

    None of them holds a patient's id.
    """
    exclusions = Counter(facts.excluded) + predictions.excluded
    metrics = summarise(predictions, analysis) | {
        "audit": list(facts.audit),
        "exclusions": dict(exclusions),
        "warnings": list(facts.warnings),
        "notes": [*facts.notes, *predictions.notes],
    }
    metrics["summary"] = prose.summary(metrics)
    earlier = _earlier_figures(folder)
    with house_style():
        content = sections(predictions, metrics, facts)
        parts = [part for section in content.values() for part in section]
        drawings = {
            part.name: base64.b64encode(save(part.figure, folder / "figures" / part.name)).decode()
            for part in parts
            if isinstance(part, Picture) and part.figure
        }
    metrics["figures"] = list(drawings)
    for file in (folder / "figures").iterdir():
        if file.stem in earlier - drawings.keys():  # It would pass for one of this report's.
            file.unlink()
    sheets = [part for part in parts if isinstance(part, Table)]
    write_workbook([*sheets, tables.flow(metrics)], facts.warnings, folder / "tables.xlsx")

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.tests |= {
        "table": lambda part: isinstance(part, Table),
        "figure": lambda cell: isinstance(cell, Number),
    }
    template = environment.from_string((files(__package__) / "page.html").read_text("utf-8"))
    page = template.render(metrics=metrics, sections=content, drawings=drawings)
    with whole(folder / "report.html") as draft:
        draft.write_text(page, encoding="utf-8")
    write_json(metrics, folder / "metrics.json")
    return metrics


def _earlier_figures(folder: Path) -> set[str]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return set(json.loads((folder / "metrics.json").read_bytes())["figures"])
    return set()
