"""A trained model, loaded once and asked about many cases."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np

from mmrnet.codes import NO_SIGNAL_WARNING, PHANTOM_WARNING, Caution, Message, Reason
from mmrnet.errors import ModelError
from mmrnet.hardware import RuntimeName, limit_threads
from mmrnet.inference.given import Given, cells_for, looked_up
from mmrnet.inference.scorer import Scorer, Scores
from mmrnet.model.cases import Case, Evidence, Preprocessed, mark_of, rows_of
from mmrnet.model.clinical import CLINICAL, clinical_row, missing_facts
from mmrnet.model.folder import Manifest, model_folder, read_manifest
from mmrnet.model.linear import linear_score
from mmrnet.model.modality import modality_named
from mmrnet.model.recipe import parse_recipe
from mmrnet.model.result import Result


class Predictor:
    """Scores preprocessed cases, and makes their results. The networks load when first needed."""

    def __init__(self, folder: Path, model_id: str, manifest: Manifest, runtime: RuntimeName):
        self.folder, self.id, self.manifest = folder, model_id, manifest
        self.recipe = parse_recipe(manifest.recipe)
        self.modality = modality_named(self.recipe.modality)
        self.finder = self.modality.finder(self.recipe)
        self.preprocessor = self.modality.preprocessor(self.recipe, folder)
        if manifest.preprocessing_version != self.preprocessor.version:
            raise ModelError(
                f"The model in {folder} was trained with preprocessing version "
                f"{manifest.preprocessing_version}, which this mmrnet does not have. Install "
                f"mmrnet {manifest.mmrnet_version}."
            )
        self.runtime = runtime
        self.files = {name: folder / name for name in manifest.checksums}
        approved = [name for name, check in manifest.precisions.items() if check.passed]
        self._networks = Scorer(
            self.files,
            manifest.checksums,
            self.recipe,
            self.preprocessor.image_shape,
            runtime,
            approved,
        )

    @classmethod
    def load(
        cls, folder: "Self | str | os.PathLike[str] | None", *, runtime: RuntimeName = "auto"
    ) -> Self:
        """Open a model folder, its run folder or `$MMRNET_MODEL`, unless given a model."""
        if not isinstance(folder, str | os.PathLike | None):
            return folder
        folder = folder or os.environ.get("MMRNET_MODEL")
        if not folder:
            raise ModelError(
                "No model: give --model DIR or set MMRNET_MODEL. None ships with mmrnet; "
                "'mmrnet train' makes one, and 'mmrnet demo' makes one from phantoms."
            )
        limit_threads()
        path = model_folder(Path(folder))
        return cls(path, *read_manifest(path), runtime)

    def __reduce__(self) -> tuple:
        """Have another process open the folder for itself."""
        return _reopened, (type(self), self.folder.absolute(), self.runtime, self.id)

    @property
    def warnings(self) -> tuple[Message, ...]:
        """What every output of this model must say."""
        decisions = [self.manifest.decision, *(one.decision for one in self.manifest.variants)]
        applies = {
            PHANTOM_WARNING: self.manifest.phantom,
            NO_SIGNAL_WARNING: not any(one.calibration.informative for one in decisions),
        }
        return tuple(warning for warning in applies if applies[warning])

    def start(self) -> RuntimeName:
        """Load the networks now, and not with the first case. Return the runtime that runs them."""
        return self._networks.start(self.preprocessor.views)

    def predict_preprocessed(
        self,
        case: Case,
        preprocessed: Preprocessed,
        *,
        subtype: Given = "",
        facts: Mapping[str, Given] | None = None,
    ) -> tuple[Result, Scores]:
        """Return the result of a preprocessed case, and the scores behind it.

        `facts` has cells as `Fact.cells` gives them. The case's headers fill in for absent ones.
        """
        level = looked_up(case.names, subtype) or ""
        cells = {
            fact.name: case.demographics.get(fact.in_headers or "", "")
            for fact in self.manifest.clinical
        } | cells_for(case.names, facts or {})
        scores = self.score([preprocessed], cells)
        result = self.result(str(case.path), [preprocessed], scores, level, cells)
        return replace(result, identifiers={**case.identifiers, **preprocessed.identifiers}), scores

    def score(
        self,
        images: Sequence[Preprocessed],
        facts: Mapping[str, str] | None = None,
        *,
        exact: bool = False,
    ) -> Scores:
        """Run the networks on one patient's preprocessed images, given their clinical cells.

        Where the rounding of a faster runtime might change the call, or if `exact`, the scores are
        those of float32, in which the model was validated.
        """
        bags = [self.preprocessor.bags(preprocessed) for preprocessed in images]
        scored = self._networks.score(bags, exact=exact)
        is_settled = self._is_settled(images, scored, facts or {})
        return scored if is_settled else self._networks.score(bags, exact=True)

    def _is_settled(
        self, images: Sequence[Preprocessed], scored: Scores, facts: Mapping[str, str]
    ) -> bool:
        """Tell whether scores lie beyond their runtime's error from every cut-off and limit."""
        check = self.manifest.precisions.get(scored.runtime)
        scores = self.view_scores(images, scored, facts)
        variant = self.manifest.variant_for(mark_of(images), scores)
        if check is None or variant is None:
            return True
        views = np.array([[scores[view] for view in variant.views]])
        if not np.isfinite(views).all() or self.manifest.gate.is_borderline(scored.moments):
            return False
        cut_offs = variant.decision.cut_offs(self.recipe.decision)
        return bool((abs(variant.decision.probability(views) - cut_offs) > check.margin).all())

    def result(
        self,
        path: str,
        images: Sequence[Preprocessed],
        scored: Scores,
        subtype: str = "",
        facts: Mapping[str, str] | None = None,
    ) -> Result:
        """Turn a patient's scores, and the cells of their clinical facts, into the answer."""
        scores = self.view_scores(images, scored, facts or {})
        variant = self.manifest.variant_for(mark_of(images), scores)
        if variant is None:
            text = (
                "This model was not validated for a case like this one. Give every phase and "
                "clinical fact that it uses, and a mask if it reads the tumour."
            )
            return self.refusal(path, Message(Reason.NOT_VALIDATED, text))
        views = {view: scores[view] for view in variant.views}
        if not all(map(math.isfinite, views.values())):
            text = f"The networks gave no finite score for {path}."
            return self.refusal(path, Message(Reason.NOT_FINITE, text))
        rejection_reasons = [
            self.preprocessor.rejection_reason(one.facts, self.manifest.acquisition)
            for one in images
        ]
        if self.recipe.gate:
            measured = [one.measures for one in images]
            rejection_reasons.append(
                self.manifest.gate.rejection_reason(
                    measured, scored.moments, self.preprocessor.measures
                )
            )
        warnings = [
            *self.warnings,
            *(warning for one in images for warning in one.warnings),
            *self._unused_views(views, facts or {}),
        ]
        result = variant.decision.result(
            views,
            self.manifest.classes,
            self.recipe.decision,
            subtype,
            list(filter(None, rejection_reasons)),
            path=path,
            warnings=tuple(dict.fromkeys(warnings)),
            source=" + ".join(preprocessed.source for preprocessed in images),
            model=self.id,
        )
        if tumour := images[0].tumour:
            place = {"tumour_point": tumour.point, "tumour_diameter_mm": tumour.diameter_mm}
            return replace(result, tumour_mark=mark_of(images), **place)  # type: ignore[arg-type]
        return result

    def view_scores(
        self, images: Sequence[Preprocessed], scored: Scores, facts: Mapping[str, str]
    ) -> dict[str, float]:
        """Return the score of every view that a patient has, the rows of numbers included."""
        rows = rows_of(images)
        if row := clinical_row(self.manifest.clinical, facts):
            rows[CLINICAL] = np.array(row)
        models = self.manifest.linear_models
        own = {view: linear_score(models[view], row).item() for view, row in rows.items()}
        scores = own | scored.views
        return {
            view: scores[view] for view in (*self.preprocessor.views, *models) if view in scores
        }

    def _unused_views(self, views: Collection[str], facts: Mapping[str, str]) -> list[Message]:
        """Say which optional views the answer does without."""
        unused = [
            what for what, own in self.preprocessor.optional_views.items() if own[0] not in views
        ]
        if self.manifest.clinical and CLINICAL not in views:
            faults = "; ".join(missing_facts(self.manifest.clinical, facts))
            unused.append("any clinical facts" + f" ({faults})" * bool(faults))
        text = (
            "The answer was made without {}, by a part of the model that was calibrated that way."
        )
        return [Message(Caution.VIEW_UNUSED, text.format(what)) for what in unused]

    def refusal(
        self, path: str, reason: str, identifiers: Mapping[str, str] | None = None
    ) -> Result:
        """Return the answer for a case that could not be scored."""
        return Result(
            path=path,
            status="refused",
            rule=self.recipe.decision.rule,
            reason=reason,
            warnings=self.warnings,
            identifiers=dict(identifiers or {}),
            target=self.manifest.classes.target,
            model=self.id,
        )

    def evidence(self, scores: Scores, result: Result | None = None) -> Evidence:
        """Return what lies behind a result, for its pictures."""
        declined = ["Out of domain: no finding."] if result and result.status != "ok" else []
        target = self.manifest.classes.target
        return Evidence(
            scores=scores.images,
            maps=self._networks.maps,
            positive=self.manifest.classes.positive,
            notice=" ".join(
                [f"{target} status." * bool(target), "For research use.", *declined, *self.warnings]
            ).strip(),
        )


def _reopened(
    kind: type[Predictor], folder: Path, runtime: RuntimeName, model_id: str
) -> Predictor:
    model = kind.load(folder, runtime=runtime)
    if model.id != model_id:
        raise ModelError(f"The model in {folder} was changed while in use. Start again.")
    return model
