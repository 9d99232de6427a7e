"""The stages of `train`: load, preprocess, fit, finalise and report."""

import json
import logging
import shutil
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mmrnet.codes import Message
from mmrnet.errors import TableError
from mmrnet.execution import Pool
from mmrnet.inference.predictor import Predictor
from mmrnet.inference.scorer import Scores
from mmrnet.model.cases import Mark
from mmrnet.model.folder import Manifest, write_model
from mmrnet.model.modality import CaseFinder, Preprocessor, modality_named, modality_of
from mmrnet.model.recipe import Recipe, load_recipe
from mmrnet.progress import Progress
from mmrnet.report import write_card
from mmrnet.storage import checksum, digest
from mmrnet.tables import (
    TRAIN,
    Cohort,
    Fit,
    SplitPlan,
    TableSource,
    level_key,
    plan_splits,
    read_cohort,
)
from mmrnet.tables.cohorts.exclusions import Kind
from mmrnet.tables.cohorts.splits import CROSS_VALIDATION, FINAL, fit_name
from mmrnet.training.precision_checks import Reference, with_precisions
from mmrnet.training.readings import Localising, Readings
from mmrnet.workflows.auditing import audit
from mmrnet.workflows.clinical_odds import clinical_odds
from mmrnet.workflows.correction_counts import with_corrections
from mmrnet.workflows.learning_curve import learning_curve
from mmrnet.workflows.locating import locate
from mmrnet.workflows.model_card import describe
from mmrnet.workflows.outputs import Outputs, Tested, path_of, probabilities
from mmrnet.workflows.preprocessing import PreprocessedCohort, exclusion_of, preprocess_cohort
from mmrnet.workflows.run_folder import WORK, Run, finish
from mmrnet.workflows.withholding import Reading, answers

if TYPE_CHECKING:
    from mmrnet.training.folds import Fitted

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Task:
    """What was asked for, checked as far as that is possible without reading an image.

    `intended` gives, by site and id, the test cohort of each patient if all images were usable.
    `balance_by` and `clinical` are the cohort's own headers of those columns. `cells` gives,
    by site and id, each patient's clinical facts for the model itself.
    """

    recipe: Recipe
    cohort: Cohort
    finder: CaseFinder
    preprocessor: Preprocessor
    outputs: Outputs
    intended: Mapping[tuple[str, str], str]
    balance_by: str | None
    clinical: Sequence[str]
    cells: Mapping[tuple[str, str], Mapping[str, str]]

    @property
    def work(self) -> Path:
        return self.outputs.folder / WORK


@dataclass(frozen=True, kw_only=True)
class Data:
    """The usable patients and their splits. `key` is a hash of all that shapes the run."""

    usable: PreprocessedCohort
    plan: SplitPlan
    key: str


@dataclass(frozen=True, kw_only=True)
class Models:
    """The model of each fit, by its name, and the files of the final one."""

    by_fit: Mapping[str, Predictor]
    final_files: Sequence[Path]


def load(
    table: TableSource,
    folder: Path,
    recipe_name: str | Path | None,
    settings: Mapping[str, object] | None,
    *,
    label: Sequence[str],
    positive: str | None,
    subgroups: Sequence[str],
    clinical: Sequence[str],
) -> Task:
    """Read the table and the recipe, and refuse at once a cohort that is too small to split."""
    cohort = read_cohort(table, label=label, positive=positive)
    paths = [row.path for patient in cohort.patients for row in patient.rows]
    if not recipe_name:
        modality = modality_of(paths)
        recipe_name = modality.special_recipe(paths) or modality.default_recipe
    recipe = load_recipe(recipe_name, settings)
    if recipe.exclude_labels:
        cohort = read_cohort(table, label=label, positive=positive, exclude=recipe.exclude_labels)
    for note in cohort.notes:
        log.info("%s", note)
    plan = plan_splits(cohort.patients, recipe.split, seed=recipe.seed, classes=cohort.classes)
    modality = modality_named(recipe.modality)
    recipe = modality.adapted(recipe, paths)
    outputs = Outputs(folder, table, cohort, subgroups, recipe.decision.by)
    return Task(
        recipe=recipe,
        cohort=cohort,
        finder=modality.finder(recipe),
        preprocessor=modality.preprocessor(recipe, None),
        outputs=outputs,
        intended={cohort.patients[index].key: split for _, split, index in plan.tests},
        balance_by=recipe.training.balance_by and outputs.column(recipe.training.balance_by),
        clinical=[outputs.column(name) for name in clinical],
        cells=outputs.clinical_cells([outputs.fact(name) for name in recipe.clinical]),
    )


def preprocess(task: Task, pool: Pool, progress: Progress, time_limit_s: float | None) -> Data:
    """Read every case into the cache, and split the patients who can be used."""
    recipe, cohort, preprocessor = task.recipe, task.cohort, task.preprocessor
    usable = preprocess_cohort(
        cohort.patients,
        task.finder,
        preprocessor.survey if isinstance(preprocessor, Localising) else preprocessor,
        pool=pool,
        progress=progress,
        time_limit_s=time_limit_s,
    )
    seen = [
        index
        for index, cases in enumerate(usable.images)
        if any(preprocessor.seen.intersection(case.fingerprints) for case in cases)
    ]
    try:
        plan = plan_splits(
            usable.patients, recipe.split, seed=recipe.seed, classes=cohort.classes, untestable=seen
        )
    except TableError as error:
        count = f"{len(usable.patients)} of {len(cohort.patients)}"
        raise TableError(f"Only {count} patients have usable images. {error}") from None
    preprocessor.check_cohort([case.details.facts for cases in usable.images for case in cases])
    weights = recipe.network.weights
    start = checksum(weights) if weights and weights.is_file() else None
    settings = [_stored(recipe), start, preprocessor.settings]
    key = digest([*settings, cohort.classes, cohort.excluded_for_key, usable.key])
    return Data(usable=usable, plan=plan, key=key)


def fit(task: Task, data: Data, pool: Pool, progress: Progress) -> dict[str, "Fitted"]:
    """Train every network, and then each fit's fusion, calibration, cut-offs and domain gate."""
    log.info("%s", data.plan.description)
    fitted, preprocessor = dict[str, "Fitted"](), task.preprocessor
    if isinstance(preprocessor, Localising):
        # Each fit has a locator of its own, which its test patients never trained.
        for name, one in data.plan.fits.items():
            readings = locate(
                task.finder,
                preprocessor,
                data.usable,
                one,
                folder=task.work / name,
                pool=pool,
                progress=progress,
            )
            fitted |= _fit(task, data, readings, {name: one}, pool, progress)
    else:
        images = data.usable.images
        readings = Readings(
            preprocessor=preprocessor, images=images, patients=range(len(images)), refusals={}
        )
        fitted = _fit(task, data, readings, data.plan.fits, pool, progress)
    pool.release()
    return fitted


def fit_smaller(
    task: Task, data: Data, fitted: Mapping[str, "Fitted"], pool: Pool, progress: Progress
) -> list[dict[str, Any]]:
    """Return the learning curve, if it is wanted. Images and features are the final fit's."""
    if not task.recipe.split.learning_curve:
        return []

    def refit(name: str, smaller: Fit) -> "Fitted":
        return _fit(task, data, fitted[FINAL].readings, {name: smaller}, pool, progress)[name]

    labels = np.array([patient.label for patient in data.usable.patients])
    curve = learning_curve(data.plan.final, fitted[FINAL], labels, refit, seed=task.recipe.seed)
    pool.release()
    return curve


def _fit(
    task: Task,
    data: Data,
    readings: Readings,
    fits: Mapping[str, Fit],
    pool: Pool,
    progress: Progress,
) -> dict[str, "Fitted"]:
    from mmrnet.training.folds import fit_all
    from mmrnet.training.networks import Networks

    patients = [data.usable.patients[index] for index in readings.patients]
    networks = Networks(
        task.recipe,
        readings,
        np.array([patient.label for patient in patients]),
        strata=[
            level_key(one.facts[task.balance_by]) if task.balance_by else "" for one in patients
        ],
        sites=[one.site for one in patients],
        work=task.work,
        pool=pool,
        progress=progress,
    )
    return fit_all(
        networks,
        {name: readings.split(one) for name, one in fits.items()},
        subtypes=list(map(task.outputs.subtype, patients)),
        clinical=[task.cells[patient.key] for patient in patients],
        work=task.work,
        pool=pool,
        progress=progress,
    )


def finalise(task: Task, data: Data, fitted: Mapping[str, "Fitted"], progress: Progress) -> Models:
    """Make a model of each fit, and check which faster number formats the final one may run in."""
    readings = fitted[FINAL].readings
    images, folds = readings.images, readings.split(data.plan.final).folds
    assets = [
        shutil.copyfile(file, task.work / name)
        for name, file in readings.preprocessor.assets.items()
    ]
    manifests = {
        name: _manifest(task, data, fit, fitted[name], assets)
        for name, fit in data.plan.fits.items()
    }
    held_out = [
        Reference(images[index], fitted[FINAL].scores[index], number)
        for number, fold in enumerate(folds)
        for index in fold.held_out
    ]
    manifests[FINAL], files = with_precisions(
        manifests[FINAL],
        {file.name: file for file in (*fitted[FINAL].weights, *assets)},
        readings.preprocessor,
        held_out,
        [case for index in folds[0].fit for case in images[index]],
        work=task.work,
        progress=progress,
    )
    by_fit = {name: Predictor(task.work, one.id, one, "auto") for name, one in manifests.items()}
    return Models(by_fit=by_fit, final_files=list(files.values()))


def report(
    task: Task,
    data: Data,
    fitted: Mapping[str, "Fitted"],
    models: Models,
    curve: Sequence[dict[str, Any]],
) -> None:
    """Give each test patient their result, and write the model, the tables and the report."""
    usable, final, folder = data.usable, models.by_fit[FINAL], task.outputs.folder
    tested = _tested(task, data, fitted, models)
    used = {*data.plan.final.development.tolist(), *(index for *_, index in data.plan.tests)}
    reason = "The tumour finder was trained on this patient, who therefore cannot be tested."
    excluded = [*task.cohort.excluded, *usable.excluded]
    excluded += [
        exclusion_of(one, reason, Kind.USED_FOR_MODEL)
        for n, one in enumerate(usable.patients)
        if n not in used
    ]
    listed = [*(usable.patients[index] for index in used), *(case.patient for case in tested)]
    development = [usable.patients[index] for index in data.plan.final.development]
    unread = _unread(data.plan.final, fitted[FINAL].readings)
    roles = _roles(data, fitted[FINAL])
    cohorts = roles["split"].reindex(range(len(usable.patients)), fill_value="").tolist()
    facts = describe(
        final,
        usable,
        notes=task.cohort.notes,
        split=data.plan.description,
        unread=len(unread),
        cohorts=cohorts,
    ).model_copy(
        update={
            "learning_curve": tuple(curve),
            "losses": fitted[FINAL].losses,
            "odds_ratios": clinical_odds(final.manifest.clinical, development, task.cells),
            "audit": tuple(
                audit(task.recipe.modality, usable, probabilities(tested), task.clinical)
            ),
            "excluded": task.outputs.exclusions(excluded, listed),
        }
    )
    facts, record = with_corrections(facts, task.cohort, tested, folder)
    record |= {
        "models": [model.id for model in models.by_fit.values()],
        "recipe": final.manifest.recipe,
        "facts": facts.model_dump(mode="json"),
    }
    with finish(folder, data.key, record):
        shutil.rmtree(folder / "model", ignore_errors=True)
        write_model(final.manifest, models.final_files, folder / "model")
        task.outputs.write(tested, excluded, facts, roles, usable=usable)
        write_card(facts, Run(folder).metrics["summary"], folder / "model")


def _unread(fit: Fit, readings: Readings) -> list[int]:
    """Return the development patients of whom there is no reading at all."""
    return sorted({*fit.development.tolist()} - {*readings.patients})


def _tested(task: Task, data: Data, fitted: Mapping[str, "Fitted"], models: Models) -> list[Tested]:
    # Without test patients, the held-out ones give figures that are labelled as apparent.
    apparent = [(FINAL, TRAIN, n) for fold in data.plan.final.folds for n in fold.held_out.tolist()]

    def reading(own: "Fitted", index: int, mark: Mark | None) -> Reading:
        found = own.readings.find(index, mark)
        if isinstance(found, Message):
            return found
        details = [case.details for case in own.readings.images[found]]
        return details, Scores(own.scores[found], own.moments(found), {})

    preprocessor, tested = fitted[FINAL].readings.preprocessor, []
    has_locator = isinstance(preprocessor, Localising) and preprocessor.assets

    def answer(name: str, split: str, index: int) -> Tested:
        patient = data.usable.patients[index]
        return answers(
            models.by_fit[name],
            patient,
            split,
            reading(fitted[name], index, None),
            reading(fitted[name], index, "locator") if has_locator else None,
            subtype=task.outputs.subtype(patient),
            cells=task.cells[patient.key],
        )

    later: dict[int, list[tuple[int, float | None]]] = defaultdict(list)
    for repeat, fits in enumerate(data.plan.repeats, 2):
        for fold, one in enumerate(fits, 1):
            for index in one.test[CROSS_VALIDATION].tolist():
                result = answer(fit_name(repeat, fold), CROSS_VALIDATION, index).result
                later[index].append((fold, result.probability))
    for name, split, index in data.plan.tests or sorted(apparent):
        case = answer(name, split, index)
        tested.append(replace(case, fold=name.partition("-")[2], repeats=later[index]))
    for patient, reason in data.usable.refused:
        if split := task.intended.get(patient.key, ""):
            tested.append(
                Tested(patient, split, models.by_fit[FINAL].refusal(path_of(patient), reason))
            )
    return tested


def _stored(recipe: Recipe) -> dict[str, Any]:
    """Return the recipe as JSON data, without the folders of its files, which may name a person."""

    def as_text(value: object) -> str:
        return value.name if isinstance(value, Path) else str(value)

    stored = json.loads(json.dumps(recipe.model_dump(), default=as_text))
    network = stored["network"]
    if network["name"].startswith(("local-dir:", "local_dir:")):
        network["name"] = "local-dir:" + Path(network["name"]).name
    return stored


def _manifest(
    task: Task, data: Data, fit: Fit, fitted: "Fitted", assets: Sequence[Path]
) -> Manifest:
    cases = [case for index in fit.development for case in data.usable.images[index]]
    facts = [case.details.facts for case in cases]
    textual = {name for own in facts for name, value in own.items() if isinstance(value, str)}
    fingerprints = {mark for case in cases for mark in case.fingerprints} | task.preprocessor.seen
    main, readings = fitted.variants[0], fitted.readings
    is_plain = not (main.mark or task.recipe.clinical)
    return Manifest(
        mmrnet_version=version("mmrnet"),
        preprocessing_version=task.preprocessor.version,
        recipe=_stored(readings.preprocessor.recipe_for(facts)),
        classes=task.cohort.classes,
        decision=main.decision,
        variants=() if is_plain else tuple(fitted.variants),
        linear_models=fitted.row_views.models,
        clinical=fitted.row_views.clinical,
        gate=fitted.gate,
        phantom=any(case.details.phantom for case in cases),
        patients=len(fit.development),
        fingerprints=tuple(sorted(fingerprints)),
        # In an order of their own, so that none can be paired with a row of the cohort.
        signatures=tuple(sorted((case.details.signature for case in cases), key=str)),
        acquisition={
            name: Counter(sorted(str(own.get(name, "")) for own in facts))
            for name in sorted(textual)
        },
        held_out_quantiles=main.quantiles,
        checksums={file.name: checksum(file) for file in (*fitted.weights, *assets)},
    )


def _roles(data: Data, final: "Fitted") -> pd.DataFrame:
    """Return each patient's cohort, their use in each fit, and the final fit's view scores."""
    roles = pd.DataFrame(
        {"patient_id": p.id, "site": p.site, "label": p.label} for p in data.usable.patients
    )
    roles["split"] = TRAIN
    for _, split, index in data.plan.tests:
        roles.loc[index, "split"] = split
    for name, fit in data.plan.fits.items():
        roles[name] = ""
        roles.loc[fit.folds[0].fit, name] = "train"
        for number, fold in enumerate(fit.folds, 1):
            roles.loc[fold.held_out, name] = f"held out in fold {number}"
        for split, indices in fit.test.items():
            roles.loc[indices, name] = split
    roles.loc[_unread(data.plan.final, final.readings), FINAL] = "no single tumour found"
    # A patient's first reading is the one with their own marks.
    scores = {final.readings.patients[one]: final.scores[one] for one in sorted(final.scores)[::-1]}
    for patient in dict.fromkeys(final.readings.patients):
        first = final.readings.images[final.readings.of([patient])[0]]
        if tumour := first[0].details.tumour:
            roles.loc[patient, "tumour_diameter_mm"] = tumour.diameter_mm
    views = pd.DataFrame.from_dict(scores, "index")
    return roles.join(views.add_prefix("view_"))[roles[FINAL] != ""]
