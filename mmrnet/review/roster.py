"""The studies under review, and the recipe or model with which they are read."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmrnet.codes import PHANTOM_WARNING
from mmrnet.review.records import Setup
from mmrnet.storage import digest
from mmrnet.tables import Classes, CohortRow
from mmrnet.tables.cohorts.studies import distinct_studies

if TYPE_CHECKING:
    from mmrnet.review.scores import Score

# Raise it when the same files and settings give other records or pictures.
STORE_VERSION = 2


@dataclass(frozen=True, kw_only=True, slots=True)
class Entry:
    """One row of the cohort. `part` tells it from the patient's other rows, if there are any."""

    id: str
    site: str
    part: str
    row: CohortRow
    score: "Score | None" = None
    levels: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Roster:
    """`entries` are in the order of their ids, because that of the table may follow the labels."""

    table: Path
    entries: Sequence[Entry]
    run: Path | None = None
    classes: Classes | None = None
    subgroups: Mapping[str, Sequence[str]] = field(default_factory=dict)
    notices: Sequence[str] = ()


def cohort_roster(table: Path) -> Roster:
    """List a cohort's studies. Their labels are not read."""
    rows = distinct_studies(table)
    entries = _entries([{"id": r.name.patient_id, "site": r.name.site, "row": r} for r in rows])
    return Roster(table=table, entries=entries)


def run_roster(run: Path, table: Path | None) -> Roster:
    """List the studies of a run, with their labels and scores. `table` is its cohort, if given."""
    from mmrnet.review.scores import read_scores
    from mmrnet.workflows.run_folder import RECORD, read_cohort_of, read_record

    cohort = read_cohort_of(run, table)
    scores, subgroups = read_scores(run, cohort)
    levels = {name: own.tolist() for name, own in subgroups.items()}
    fields = [
        {"id": patient.id, "site": patient.site, "row": row, "score": scores[number]}
        | {"levels": {name: own[number] for name, own in levels.items()}}
        for number, patient in enumerate(cohort.patients)
        for row in patient.rows
    ]
    return Roster(
        table=cohort.source.path,
        entries=_entries(fields),
        run=run,
        classes=cohort.classes,
        subgroups={
            name: own.cat.remove_unused_categories().cat.categories.tolist()
            for name, own in subgroups.items()
        },
        notices=read_record(run / RECORD)["facts"]["warnings"],
    )


def setup_for(
    roster: Roster, model: Path | None, recipe: str | Path | None, settings: Mapping[str, object]
) -> Setup:
    """Check the model or the recipe. With neither, each study gets its kind's default recipe."""
    basis = [STORE_VERSION, version("mmrnet")]
    if not model and roster.run and (roster.run / "model").is_dir():
        model = roster.run
    if model:
        from mmrnet.model.folder import model_folder, read_manifest

        folder = model_folder(model).absolute()
        model_id, manifest = read_manifest(folder)
        return Setup(
            digest([*basis, model_id]),
            model=folder,
            model_id=model_id,
            notices=(PHANTOM_WARNING,) * manifest.phantom,
            has_close_ups=_reads_tumour(manifest.recipe),
        )
    if recipe or settings:
        from mmrnet.model.modality import modality_of
        from mmrnet.model.recipe import load_recipe

        name = recipe or modality_of(one.row.path for one in roster.entries).default_recipe
        values = load_recipe(name, settings).model_dump(mode="json")
        return Setup(digest([*basis, values]), recipe=values, has_close_ups=_reads_tumour(values))
    return Setup(digest(basis))


def _reads_tumour(recipe: Mapping[str, Any]) -> bool:
    return recipe.get("ct", {}).get("focus") == "tumour"


def _entries(rows: list[dict]) -> list[Entry]:
    rows.sort(key=lambda one: (re.sub(r"\d+", lambda n: n[0].zfill(20), one["id"]), one["site"]))
    totals, seen = Counter((one["id"], one["site"]) for one in rows), defaultdict[tuple, int](int)
    entries = []
    for one in rows:
        seen[who := (one["id"], one["site"])] += 1
        entries.append(Entry(**one, part=f"{seen[who]} of {totals[who]}" * (totals[who] > 1)))
    return entries
