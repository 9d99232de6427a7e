"""Exporting the radiomic features of a cohort's tumours as a table."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mmrnet.codes import Message, Reason
from mmrnet.ct.case_finder import CtFinder
from mmrnet.ct.radiomics import IBSI_CODES
from mmrnet.ct.recipe import CtRecipe
from mmrnet.ct.tumour.preprocessor import RADIOMICS, TumourPreprocessor
from mmrnet.errors import RecipeError, RunError, TableError
from mmrnet.execution import Pool
from mmrnet.inference.predictor import Predictor
from mmrnet.model.cases import Preprocessed
from mmrnet.model.recipe import load_recipe
from mmrnet.progress import Progress, silent
from mmrnet.tables import CohortRow, TableSource, table_path
from mmrnet.tables.cohorts.studies import read_studies
from mmrnet.tables.writing import write_rows
from mmrnet.training.cache_limit import cache_in_use
from mmrnet.workflows.preprocessing import SAMPLED_PATHS, read_rows

_COLUMNS = """
    patient_id site path reason_code reason warnings source mark tumour_point tumour_diameter_mm
    voxel_mm
"""
_NO_PATH = Message(Reason.NOT_FOUND, "The row has no path.")
_NO_MASK = Message(
    Reason.ANNOTATION, "The row has no mask. Give one, or give --model to outline the tumour."
)


@dataclass(frozen=True, kw_only=True)
class RadiomicsTable:
    """The table that was written, how many studies have features, and why each other has none."""

    path: Path
    measured: int
    failures: tuple[tuple[str, str], ...]


def radiomics(
    cohort: TableSource,
    out: str | os.PathLike[str],
    *,
    model: Predictor | str | os.PathLike[str] | None = None,
    recipe: str | Path | None = None,
    settings: Mapping[str, object] | None = None,
    overwrite: bool = False,
    scheduler: object = None,
    progress: Progress = silent,
) -> RadiomicsTable:
    """Write a CSV with the radiomic features of each study. One that fails has a reason instead.

    Parameters
    ----------
    cohort
        A table with `patient_id`, `path` and `mask`. It needs no labels.
    model
        A model of the tumour. Its settings apply, and it outlines the tumours that have no mask.
    recipe, settings
        Without a model, the recipe to follow, by default `ct-tumour`, and changes to it.
    scheduler
        A Dask scheduler's address, or a Dask cluster, whose workers then read the studies.

    Raises
    ------
    MmrnetError
        If the table, the model or the recipe cannot be used, or `out` exists without `overwrite`.
    """
    if model and (recipe or settings):
        raise ValueError("give a model or a recipe with its settings, not both")
    target, studies, source = Path(out), read_studies(cohort), table_path(cohort)
    if target.exists() and (target.is_dir() or target.resolve() == source.resolve()):
        raise RunError(f"{target} is a folder or the cohort table. Give --out a new file name.")
    if target.exists() and not overwrite:
        raise RunError(f"{target} exists. Choose another --out, or add --overwrite.")
    preprocessor = _preprocessor(model, recipe, settings)
    rows = {
        number: row
        for number, (_, row) in enumerate(studies)
        if row and (preprocessor.assets or row.cells.get("mask"))
    }
    if not rows:
        raise TableError(
            f"No row of {source} has a mask. Add the column 'mask', or give --model with a model "
            "that locates tumours."
        )
    outcomes = _read(rows, preprocessor, scheduler, progress)
    features = {
        view: [view.removesuffix(RADIOMICS).replace("-", "_") + name for name in IBSI_CODES]
        for view in preprocessor.row_views
    }
    lines, failures = [], []
    for number, (patient_id, row) in enumerate(studies):
        line: dict[str, object] = {"patient_id": patient_id}
        line |= {"site": row.cells.get("site"), "path": row.path} if row else {}
        outcome = outcomes.get(number, _NO_MASK if row else _NO_PATH)
        if isinstance(outcome, Message):
            failures.append((patient_id, str(outcome)))
            line |= {"reason_code": outcome.code.value, "reason": outcome}
        elif tumour := outcome.tumour:
            line |= {
                "warnings": " | ".join(outcome.warnings),
                "source": outcome.source,
                "mark": tumour.mark,
                "tumour_point": tumour.point,
                "tumour_diameter_mm": tumour.diameter_mm,
                "voxel_mm": preprocessor.voxel_mm,
            }
            for view, values in outcome.rows.items():
                line |= zip(features[view], values, strict=True)
        lines.append(line)
    headers = [*_COLUMNS.split(), *(name for names in features.values() for name in names)]
    write_rows(headers, (map(line.get, headers) for line in lines), target)
    return RadiomicsTable(
        path=target, measured=len(lines) - len(failures), failures=tuple(failures)
    )


def _preprocessor(
    model: Predictor | str | os.PathLike[str] | None,
    recipe: str | Path | None,
    settings: Mapping[str, object] | None,
) -> TumourPreprocessor:
    loaded = Predictor.load(model) if model else None
    chosen = loaded.recipe if loaded else load_recipe(recipe or "ct-tumour", settings)
    if not isinstance(chosen, CtRecipe) or chosen.ct.focus != "tumour":
        raise RecipeError(
            "Radiomic features need a CT model or recipe with ct.focus=tumour. Leave out --model "
            "and --recipe to measure the masks as 'ct-tumour' does."
        )
    tumour = chosen.ct.tumour.model_copy(update={"radiomics": True})
    chosen = chosen.model_copy(update={"ct": chosen.ct.model_copy(update={"tumour": tumour})})
    return TumourPreprocessor(chosen, loaded.folder if loaded else None)


def _read(
    rows: Mapping[int, CohortRow],
    preprocessor: TumourPreprocessor,
    scheduler: object,
    progress: Progress,
) -> dict[int, Preprocessed | Message]:
    tasks, read = list(rows.values()), dict[int, Preprocessed | Message]()
    sample = [row.path for row in tasks[:: max(1, len(tasks) // SAMPLED_PATHS)]]
    with cache_in_use(), Pool(scheduler, shared=sample) as pool:
        outcomes = read_rows(tasks, CtFinder(preprocessor.recipe), preprocessor, pool)
        for number, outcome in zip(rows, outcomes, strict=True):
            read[number] = outcome if isinstance(outcome, Message) else outcome.details
            progress("Reading tumours", len(read), len(rows))
    return read
