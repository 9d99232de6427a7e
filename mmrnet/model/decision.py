"""From view scores to a probability, and from that to a call."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel

from mmrnet.codes import Message, Reason
from mmrnet.model.fusion import Fusion, fit_fusion
from mmrnet.model.recipe import DecisionConfig, Recipe
from mmrnet.model.result import Result
from mmrnet.stats import (
    Band,
    Calibration,
    Targets,
    bands_by_level,
    double_threshold,
    fit_calibration,
    youden_threshold,
)
from mmrnet.tables import Classes, level_key


class Decision(BaseModel, frozen=True, extra="forbid"):
    """Everything after the networks.

    Both rules are always fitted, so that a report can show both; the recipe says which one calls.
    `threshold` is Youden's, `band` the double threshold, and `bands` that of each subtype.
    """

    fusion: Fusion
    calibration: Calibration
    threshold: float
    band: Band
    bands: dict[str, Band]

    def cut_offs(self, config: DecisionConfig) -> np.ndarray:
        """Return, in order, every probability at which a call changes in any subtype."""
        if config.rule != "double":
            return np.array([self.threshold])
        bands = self.bands.values() if config.by else [self.band]
        return np.sort([end for band in bands for end in (band.low, band.high) if 0 < end < 1])

    def probability(self, scores: np.ndarray) -> np.ndarray:
        """Return the calibrated probability for each row of scores (patients, views)."""
        return self.calibration(self.fusion(scores))

    def quantiles(self, scores: np.ndarray) -> tuple[float, ...]:
        """Return the probabilities of these patients (patients, views) in steps of 5%."""
        return tuple(np.quantile(self.probability(scores), np.linspace(0, 1, 21)).tolist())

    def result(
        self,
        views: Mapping[str, float],
        classes: Classes,
        config: DecisionConfig,
        subtype: str = "",
        rejection_reasons: Sequence[Message] = (),
        **about: Any,
    ) -> Result:
        """Return the figures and call for one patient's view scores, and the rest `about`.

        With any `rejection_reasons` the case is out of domain, and gets no call.
        """
        scores = np.array([list(views.values())])
        probability = float(self.probability(scores)[0])
        variance = float(self.fusion.variance_at(scores)[0])
        band = self.bands.get(level_key(subtype)) if config.by else self.band
        applied = band if config.rule == "double" else Band(low=self.threshold, high=self.threshold)
        call, reason = "indeterminate", None
        if rejection_reasons:
            reason = Message(rejection_reasons[0].code, " ".join(dict.fromkeys(rejection_reasons)))
        elif not self.calibration.informative:
            reason = Message(Reason.NO_SIGNAL, "The model cannot tell the classes apart.")
        elif applied is None:
            known = ", ".join(self.bands) or "none"
            given = f"{subtype!r} has no cut-offs" if subtype else "is not given (--subtype)"
            text = f"The {config.by} {given}. This model has cut-offs for: {known}."
            reason = Message(Reason.NO_CUT_OFF, text)
        elif applied.low <= probability < applied.high:
            reason = Message(Reason.UNCERTAIN, "The probability lies in the uncertain band.")
        else:
            call = classes.positive if probability >= applied.high else classes.negative
        return Result(
            status="out-of-domain" if rejection_reasons else "ok",
            target=classes.target,
            probability=probability,
            call=call,
            reason=reason,
            rule=config.rule,
            threshold=self.threshold,
            band_low=band.low if band else None,
            band_high=band.high if band else None,
            views=dict(views),
            variance=None if np.isnan(variance) else variance,
            **about,
        )


def fit_decision(
    scores: np.ndarray, labels: np.ndarray, recipe: Recipe, *, subtypes: Sequence[str] = ()
) -> Decision:
    """Fit on scores (patients, views) from networks that were not trained on those patients."""
    fusion, cross_fitted = fit_fusion(scores, labels, recipe.fusion, seed=recipe.seed)
    targets, out_of_fold = recipe.decision.targets, recipe.split.folds > 1
    return decision_for(fusion, cross_fitted, labels, targets, subtypes, out_of_fold=out_of_fold)


def decision_for(
    fusion: Fusion,
    fused: np.ndarray,
    labels: np.ndarray,
    targets: Targets,
    subtypes: Sequence[str],
    *,
    out_of_fold: bool = False,
) -> Decision:
    """Fit the calibration and the cut-offs on fused scores of patients new to the fusion."""
    calibration = fit_calibration(fused, labels, out_of_fold=out_of_fold)
    probabilities = calibration(fused)
    return Decision(
        fusion=fusion,
        calibration=calibration,
        threshold=youden_threshold(labels, probabilities),
        band=double_threshold(labels, probabilities, targets),
        bands=bands_by_level(labels, probabilities, subtypes, targets) if targets.by else {},
    )
