"""Combines two models of different modalities, on patients who are new to both."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mmrnet.errors import ModelError, TableError
from mmrnet.execution import Pool
from mmrnet.model.decision import fit_decision
from mmrnet.model.recipe import Recipe
from mmrnet.model.result import Result
from mmrnet.progress import Progress, silent
from mmrnet.report import RunFacts, write_card
from mmrnet.storage import digest
from mmrnet.tables import (
    Cohort,
    Exclusion,
    Patient,
    SplitConfig,
    TableSource,
    plan_splits,
)
from mmrnet.tables.cohorts.exclusions import Kind
from mmrnet.tables.cohorts.labels import described_classes, same_classes
from mmrnet.training.cache_limit import cache_in_use
from mmrnet.workflows.correction_counts import with_corrections
from mmrnet.workflows.evaluation import preprocess_for, read_cohort_for
from mmrnet.workflows.model_card import INTENDED_USE
from mmrnet.workflows.multimodal_model import MultimodalModel
from mmrnet.workflows.outputs import OUTPUTS, Outputs, Tested, path_of
from mmrnet.workflows.prediction import Model
from mmrnet.workflows.preprocessing import exclusion_of
from mmrnet.workflows.run_folder import Run, claim, finish, locked, record_source
from mmrnet.workflows.scoring import score_each

FOLDS = 5


def fuse(
    cohorts: Sequence[TableSource],
    models: Sequence[Model | str | os.PathLike[str]],
    out: str | os.PathLike[str],
    *,
    label: Sequence[str] = (),
    positive: str | None = None,
    subgroups: Sequence[str] = (),
    overwrite: bool = False,
    progress: Progress = silent,
) -> Run:
    """Combine two models into one, and test the combination by five-fold cross-validation.

    `cohorts` are a table for each of `models`, in the same order. A patient must be in both under
    one id and site, with one label, and be new to both models. The new model is `out/model`.
    """
    loaded = list(map(Model.load, models))
    for member in loaded:
        if member.manifest.variants:
            raise ModelError(
                f"The model in {member.folder} reads the tumour or clinical facts, so its "
                "probability depends on what is given for a patient, and one fusion cannot be "
                "validated for all of those. Fuse models of whole images without clinical facts."
            )
    members = {model.recipe.modality: model for model in loaded}
    if not len(members) == len(loaded) == len(cohorts) == 2:
        raise ModelError("Give two models of different modalities, and a cohort table for each.")
    classes = [model.manifest.classes for model in loaded]
    if not same_classes(*classes):
        targets = " and ".join(map(described_classes, classes))
        raise ModelError(f"The models predict {targets}. Train both on the same labels.")
    folder = Path(out)
    tables = [
        read_cohort_for(model, cohort, label, positive)
        for cohort, model in zip(cohorts, loaded, strict=True)
    ]
    outputs = Outputs(folder, cohorts[0], tables[0], subgroups, None)
    with locked(folder), cache_in_use(), Pool() as pool:
        excluded: list[Exclusion] = []
        first, second = (
            _scored(*pair, excluded, pool, progress) for pair in zip(tables, loaded, strict=True)
        )
        pairs = {}
        for key, (patient, result) in {**second, **first}.items():
            if key not in first or key not in second:
                why = ("There is no usable case of the other modality.", Kind.ONE_MODALITY)
            elif second[key][0].label != patient.label:
                why = ("The two tables give different labels.", Kind.CONFLICTING)
            else:
                pairs[key] = (replace(patient, split=None), [result, second[key][1]])
                continue
            excluded.append(exclusion_of(patient, *why))
        patients = [patient for patient, _ in pairs.values()]
        results = [own for _, own in pairs.values()]
        try:
            plan = plan_splits(patients, SplitConfig(outer_folds=FOLDS), seed=0)
        except TableError as error:
            raise TableError(
                f"{len(patients)} new patients have both modalities. {error}"
            ) from None
        scores = np.array([[result.probability for result in own] for own in results])
        labels = np.array([patient.label for patient in patients])
        run_key = digest(
            [[model.id for model in loaded], list(pairs), scores.round(6).tolist(), labels.tolist()]
        )
        if claim(folder, run_key, [*OUTPUTS, "model"], overwrite=overwrite):
            record_source(tables[0], folder)
            return Run(folder)

        def fitted(without: Sequence[int] | np.ndarray) -> MultimodalModel:
            kept = np.setdiff1d(np.arange(len(labels)), without).astype(int)
            return MultimodalModel(members, fit_decision(scores[kept], labels[kept], Recipe()))

        tested = []
        for number, fit in enumerate(plan.outer, 1):
            for split, indices in fit.test.items():
                model = fitted(indices)
                tested += [
                    Tested(patients[i], split, model.combined(results[i]), str(number))
                    for i in indices
                ]
        final = fitted([])
        facts = RunFacts(
            classes=final.classes,
            warnings=final.warnings,
            warning_codes=tuple(warning.code for warning in final.warnings),
            cut_offs_from="the patients of the other folds",
            card={
                "Model id": final.id,
                "Intended use": INTENDED_USE,
                "Output": f"The probability of {final.classes.positive}",
                "Members": ", ".join(f"{name} {model.id}" for name, model in members.items()),
                "Fusion": final.decision.fusion.note,
            },
            methods=(
                "Model. The calibrated probabilities of two fixed models were combined in patients "
                "who were new to both. The combination, its calibration and its cut-off were "
                f"tested by {FOLDS}-fold cross-validation. {final.decision.fusion.note}",
            ),
            excluded=outputs.exclusions(excluded, patients),
        )
        ids = sorted({case.result.model for case in tested})
        both = replace(
            tables[0],
            reviews=tables[0].reviews + tables[1].reviews,
            unmatched_corrections=sum(one.unmatched_corrections for one in tables),
        )
        facts, record = with_corrections(facts, both, tested, folder)
        record |= {"models": ids, "facts": facts.model_dump(mode="json")}
        with finish(folder, run_key, record):
            final.write(folder / "model")
            outputs.write(tested, excluded, facts)
            write_card(facts, Run(folder).metrics["summary"], folder / "model")
    return Run(folder)


def _scored(
    table: Cohort, model: Model, excluded: list[Exclusion], pool: Pool, progress: Progress
) -> dict[tuple[str, str], tuple[Patient, Result]]:
    """Return each new, usable patient's result by id and site, and add the rest to `excluded`."""
    usable = preprocess_for(model, table, pool, progress)
    excluded += [*table.excluded, *usable.excluded]
    scored = {}
    each = score_each(model, usable.images, pool, progress)
    for patient, cases, scores in zip(usable.patients, usable.images, each, strict=True):
        result = model.result(path_of(patient), [case.details for case in cases], scores)
        if result.status == "ok":
            scored[patient.id, patient.site] = patient, result
        else:
            excluded.append(exclusion_of(patient, str(result.reason), result.status))
    return scored
