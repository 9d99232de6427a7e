"""From a cohort table to a model and its measured performance."""

import json
import logging
import os
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mmrnet.errors import TableError
from mmrnet.gpus import usable_gpus
from mmrnet.hardware import limit_threads
from mmrnet.inference.predictor import Model
from mmrnet.inference.scorer import Scores
from mmrnet.model.folder import Manifest, write_model
from mmrnet.model.modality import Modality, Progress, modality_named, modality_of, silent
from mmrnet.model.recipe import Recipe, load_recipe
from mmrnet.storage import checksum, digest
from mmrnet.tables import (
    TRAIN,
    Classes,
    Fit,
    Patient,
    SplitPlan,
    level_key,
    plan_splits,
    read_cohort,
)
from mmrnet.training.cache_limit import cache_in_use
from mmrnet.training.precision_checks import Reference, with_precisions
from mmrnet.workflows.auditing import audit
from mmrnet.workflows.model_card import describe
from mmrnet.workflows.outputs import OUTPUTS, Outputs, Tested, path_of, probabilities
from mmrnet.workflows.preprocessing import (
    SEEN,
    PreprocessedCohort,
    exclusion_of,
    pool_for,
    preprocess_cohort,
)
from mmrnet.workflows.run_folder import SPLITS, WORK, Run, claim, finish, locked

if TYPE_CHECKING:
    from mmrnet.training.folds import Fitted

__all__ = ["train"]

log = logging.getLogger(__name__)

FINAL = "final"
MANY_IMAGES = 100_000  # For a ResNet101 on each view, a day on two cores.


def train(
    cohort: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    recipe: str | Path | None = None,
    settings: Mapping[str, object] | None = None,
    label: Sequence[str] = (),
    positive: str | None = None,
    subgroups: Sequence[str] = (),
    clinical: Sequence[str] = (),
    overwrite: bool = False,
    scheduler: object = None,
    time_limit_s: float | None = None,
    progress: Progress = silent,
) -> Run:
    """Train a model, test it on patients who influenced nothing, and write a run folder.

    The same call resumes a run that was killed, and returns a finished one as it is.

    Parameters
    ----------
    cohort
        A table with `patient_id`, `path` and `label`.
    out
        The run folder. The model is `out/model`.
    recipe
        A built-in name or a YAML file. The default is `mmrnet`, or `slide-msi` for slides.
    settings
        Changes to the recipe, such as `{"training.epochs": 10}`.
    label
        The column of the labels, or the four columns of the stains for MMR proteins.
    positive
        The label of the positive class, where the table leaves that open.
    subgroups
        Columns to report by, beside the default ones: `"age"`, or `"age=50,70"` to cut it there.
    clinical
        Columns for a clinical baseline, which the audit sets the model against.
    overwrite
        Replace what an earlier run left in `out`.
    scheduler
        A Dask scheduler's address, or a Dask cluster, whose workers then read and train.
    time_limit_s
        How long reading one row may take. The default is 10 minutes, or 60 with a tumour finder.

    Raises
    ------
    MmrnetError
        If the table, the recipe or the folder cannot be used. Bad studies are listed in
        `out/excluded.csv` and raise nothing.
    """
    folder, table = Path(out), read_cohort(Path(cohort), label=label, positive=positive)
    paths = (row.path for patient in table.patients for row in patient.rows)
    config = load_recipe(recipe or modality_of(paths).default_recipe, settings)
    if config.exclude_labels:
        table = read_cohort(
            Path(cohort), label=label, positive=positive, exclude=config.exclude_labels
        )
    for note in table.notes:
        log.info("%s", note)
    # Planned before any image is read, so that a cohort that is too small is refused at once.
    intended = plan_splits(table.patients, config.split, seed=config.seed, classes=table.classes)
    modality = modality_named(config.modality)(config)
    outputs = Outputs(folder, Path(cohort), table, subgroups, config.decision.by)
    balance_by = config.training.balance_by and outputs.column(config.training.balance_by)
    baseline = [outputs.column(name) for name in clinical]

    limit_threads()
    drawn = len(table.patients) * config.training.images_per_patient * config.training.epochs
    if drawn > MANY_IMAGES and not (config.network.frozen or scheduler or usable_gpus()):
        log.warning(
            "There is no GPU, so this recipe may take days. 'ct-quick' and 'slide-msi' suit a CPU."
        )
    with locked(folder), cache_in_use(), pool_for(table.patients, folder, scheduler) as pool:
        intake = preprocess_cohort(
            table.patients, modality, pool=pool, progress=progress, time_limit_s=time_limit_s
        )
        known_to_finder = [
            index
            for index, cases in enumerate(intake.images)
            if any(modality.seen.intersection(case.fingerprints) for case in cases)
        ]
        try:
            plan = plan_splits(
                intake.patients,
                config.split,
                seed=config.seed,
                classes=table.classes,
                untestable=known_to_finder,
            )
        except TableError as error:
            usable = f"{len(intake.patients)} of {len(table.patients)}"
            raise TableError(f"Only {usable} patients have usable images. {error}") from None
        modality.settled([case.about["facts"] for cases in intake.images for case in cases])
        weights = config.network.weights
        start = checksum(weights) if weights and weights.is_file() else None
        key = digest(
            [_stored(config), start, modality.settings, table.classes, table.excluded, intake.key]
        )
        if claim(folder, key, [*OUTPUTS, "model", SPLITS], overwrite=overwrite):
            log.info("%s already holds this run.", folder)
            outputs.report_again(intake, baseline)
            return Run(folder)
        log.info("%s", plan.description)

        from mmrnet.training.folds import fit_all
        from mmrnet.training.networks import Networks

        work, labels = folder / WORK, np.array([patient.label for patient in intake.patients])
        strata = [
            level_key(patient.facts[balance_by]) if balance_by else ""
            for patient in intake.patients
        ]
        networks = Networks(
            config,
            modality,
            intake.images,
            labels,
            strata=strata,
            work=work,
            pool=pool,
            progress=progress,
        )
        for name, file in modality.assets.items():
            shutil.copyfile(file, work / name)
        fits = _named(plan)
        subtypes = [outputs.subtype(patient) for patient in intake.patients]
        fitted = fit_all(networks, fits, subtypes=subtypes, work=work, pool=pool, progress=progress)
        pool.release()
        models = {
            name: _model(work, modality, table.classes, intake, fits[name], fitted[name])
            for name in fits
        }
        folds = plan.final.folds
        held_out = [
            Reference(intake.images[index], fitted[FINAL].scores[index], number)
            for number, fold in enumerate(folds)
            for index in fold.held_out
        ]
        manifest, files = with_precisions(
            models[FINAL].manifest,
            models[FINAL].files | {file.name: file for file in fitted[FINAL].weights},
            modality,
            held_out,
            [case for index in folds[0].fit for case in intake.images[index]],
            work=work,
            progress=progress,
        )
        final = models[FINAL] = Model(work, manifest.id, manifest, "auto")
        tested = []
        # Without test patients, the held-out ones give figures that are labelled as apparent.
        apparent = [(FINAL, TRAIN, i) for i in sorted(fitted[FINAL].scores)]
        for name, split, index in list(_tests(plan)) or apparent:
            patient, images = intake.patients[index], [c.open() for c in intake.images[index]]
            scores = Scores(fitted[name].scores[index], fitted[name].look(index), {})
            result = models[name].result(path_of(patient), images, scores, subtypes[index])
            tested.append(Tested(patient, split, result, name.partition("-")[2]))
        meant_for = {id(table.patients[index]): split for _, split, index in _tests(intended)}
        tested += [
            Tested(patient, meant_for[id(patient)], final.refusal(path_of(patient), reason))
            for patient, reason in intake.refused
            if id(patient) in meant_for
        ]
        unused = _unused(intake.patients, plan)
        reason = "The tumour finder was trained on this patient, who therefore cannot be tested."
        excluded = [
            *table.excluded,
            *intake.excluded,
            *(exclusion_of(one, reason, SEEN) for one in unused),
        ]
        listed = [
            *(one for one in intake.patients if one not in unused),
            *(case.patient for case in tested),
        ]
        facts = describe(final, intake, notes=table.notes, split=plan.description).model_copy(
            update={
                "losses": fitted[FINAL].losses,
                "audit": tuple(audit(intake, probabilities(tested), baseline)),
                "excluded": outputs.exclusions(excluded, listed),
            }
        )
        record = {
            "models": [model.id for model in models.values()],
            "recipe": final.manifest.recipe,
            "facts": facts.model_dump(mode="json"),
        }
        with finish(folder, key, record):
            shutil.rmtree(folder / "model", ignore_errors=True)
            write_model(
                final.manifest,
                files.values(),
                folder / "model",
            )
            outputs.write(tested, excluded, facts, _roles(intake.patients, plan, fitted[FINAL]))
    return Run(folder)


def _named(plan: SplitPlan) -> dict[str, Fit]:
    return {FINAL: plan.final, **{f"outer-{n}": fit for n, fit in enumerate(plan.outer, 1)}}


def _tests(plan: SplitPlan) -> Iterator[tuple[str, str, int]]:
    """Yield the fit, the cohort and the index of every test patient."""
    for name, fit in _named(plan).items():
        for split, patients in fit.test.items():
            yield from ((name, split, index) for index in patients.tolist())


def _unused(patients: Sequence[Patient], plan: SplitPlan) -> list[Patient]:
    """Return the patients who are neither developed on nor tested."""
    fold = plan.final.folds[0]
    used = set(np.concatenate([fold.fit, fold.held_out, *plan.final.test.values()]).tolist())
    return [patient for index, patient in enumerate(patients) if index not in used]


def _stored(recipe: Recipe) -> dict[str, Any]:
    """Return the recipe as JSON data, without the folders of its files, which may name a person."""

    def as_text(value: object) -> str:
        return value.name if isinstance(value, Path) else str(value)

    stored = json.loads(json.dumps(recipe.model_dump(), default=as_text))
    network = stored["network"]
    if network["name"].startswith(("local-dir:", "local_dir:")):
        network["name"] = "local-dir:" + Path(network["name"]).name
    return stored


def _model(
    work: Path,
    modality: Modality,
    classes: Classes,
    intake: PreprocessedCohort,
    fit: Fit,
    fitted: "Fitted",
) -> Model:
    used = np.concatenate([fit.folds[0].fit, fit.folds[0].held_out])
    cases = [case for index in used for case in intake.images[index]]
    facts = [case.about["facts"] for case in cases]
    textual = {name for own in facts for name, value in own.items() if isinstance(value, str)}
    fingerprints = {mark for case in cases for mark in case.fingerprints} | modality.seen
    held_out_scores = [list(fitted.scores[n].values()) for fold in fit.folds for n in fold.held_out]
    manifest = Manifest(
        mmrnet_version=version("mmrnet"),
        preprocessing_version=modality.preprocessing_version,
        recipe=_stored(modality.settled(facts)),
        classes=classes,
        decision=fitted.decision,
        gate=fitted.gate,
        phantom=any(case.about["phantom"] for case in cases),
        patients=len(used),
        fingerprints=tuple(sorted(fingerprints)),
        # In an order of their own, so that none can be paired with a row of the cohort.
        signatures=tuple(sorted((case.signature for case in cases), key=str)),
        acquisition={
            name: Counter(sorted(str(own.get(name, "")) for own in facts))
            for name in sorted(textual)
        },
        held_out_quantiles=fitted.decision.quantiles(np.array(held_out_scores)),
        checksums={
            file.name: checksum(file)
            for file in [*fitted.weights, *(work / name for name in modality.assets)]
        },
    )
    return Model(work, manifest.id, manifest, "auto")


def _roles(patients: Sequence[Patient], plan: SplitPlan, final: "Fitted") -> pd.DataFrame:
    """Return each patient's cohort, their use in each fit, and the final fit's view scores."""
    roles = pd.DataFrame({"patient_id": p.id, "site": p.site, "label": p.label} for p in patients)
    roles["split"] = TRAIN
    for _, split, index in _tests(plan):
        roles.loc[index, "split"] = split
    for name, fit in _named(plan).items():
        roles[name] = ""
        roles.loc[fit.folds[0].fit, name] = "train"
        for number, fold in enumerate(fit.folds, 1):
            roles.loc[fold.held_out, name] = f"held out in fold {number}"
        for split, indices in fit.test.items():
            roles.loc[indices, name] = split
    views = pd.DataFrame.from_dict(final.scores, "index")
    return roles.join(views.add_prefix("view_"))[roles[FINAL] != ""]
