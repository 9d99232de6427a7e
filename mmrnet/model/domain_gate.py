"""The domain gate: is this case anything like those that the model was made from?"""

from collections.abc import Mapping, Sequence
from operator import not_

import numpy as np
from pydantic import BaseModel, Field

from mmrnet.codes import Message, Reason
from mmrnet.model.cases import Measure
from mmrnet.model.encoder_span import EncoderSpan, fit_span

FALSE_REJECTIONS = 0.01
# A distance of 1 is the usual one between two images of the development patients. A case whose
# mean image is nearer than this always passes, however alike those patients happen to be.
LEAST_LIMIT = 1.0
DISTANCE_MARGIN = 1.3
FEW_PATIENTS = 10
NEAR = 0.9
BORDER = 0.1
MAX_PATIENTS = 2000  # Their feature moments are held in memory together.

FeatureMoments = Mapping[str, np.ndarray]
"""For each view, the mean and the mean square of a case's features: (2, features)."""


def feature_moments(features: np.ndarray) -> np.ndarray:
    """Sum up a bag's features (images, features) for the gate."""
    return np.stack([features.mean(axis=0), np.square(features).mean(axis=0)])


def gate_sample(patients: int) -> np.ndarray:
    """Return the indices of the patients whose features a gate is fitted on: all, or a sample."""
    return np.linspace(0, patients - 1, min(patients, MAX_PATIENTS)).round().astype(int)


class Gate(BaseModel, frozen=True, extra="forbid"):
    """Limits on the modality's measures, and on how far each view's features may lie from usual."""

    ranges: dict[str, tuple[float, float]]
    centre: dict[str, tuple[float, ...]]
    spread: dict[str, tuple[float, ...]]
    limit: float
    spans: dict[str, EncoderSpan] = Field(default={}, exclude_if=not_)

    def is_borderline(self, moments: FeatureMoments) -> bool:
        """Tell whether a slight change in the features could change the gate's answer."""
        return abs(_distance(moments, self.centre, self.spread) / self.limit - 1) < BORDER

    def rejection_reason(
        self,
        cases: Sequence[Mapping[str, float]],
        moments: FeatureMoments,
        measures: Mapping[str, Measure],
    ) -> Message | None:
        """Say how a patient's cases depart from the model's, or return None."""
        faults = [
            f"{measure.name} is {measure.shown(own[name])}{measure.unit}, "
            f"outside the allowed range of {measure.shown(low)} to {measure.shown(high)}"
            for own in cases
            for name, (low, high) in self.ranges.items()
            if name in own and not low <= own[name] <= high
            for measure in [measures[name]]
        ]
        distance = _distance(moments, self.centre, self.spread)
        if distance > self.limit:
            faults.append(
                "the network's features differ from the usual ones by "
                f"{distance / self.limit:.2f} times the allowed amount"
            )
        if not all(span.contains(moments[view][0]) for view, span in self.spans.items()):
            faults.append("the features seem to come from another encoder")
        text = f"Unlike the model's training images: {'; '.join(faults)}."
        return Message(Reason.OUT_OF_DOMAIN, text) if faults else None


def fit_gate(
    cases: Sequence[Mapping[str, float]],
    patients: Sequence[FeatureMoments],
    measures: Mapping[str, Measure],
    *,
    precomputed: bool = False,
) -> Gate:
    """Fit on development cases' measures, and on the features of patients new to the networks.

    Each limit is a far quantile of these patients, with a margin. It is never nearer to their
    median than the measure's tolerance, so a few or similar patients stop only gross departures.
    Only features that were `precomputed` may come from another encoder, and are checked for that.
    """
    tail = FALSE_REJECTIONS / (2 * sum(measure.widens for measure in measures.values()) + 1)
    ranges = {}
    for name, measure in measures.items():
        if values := [own[name] for own in cases if name in own]:
            scaled = np.log(values) if measure.is_ratio else values
            reach = np.log(measure.reach) if measure.is_ratio else measure.reach
            shares = [tail, 0.5, 1 - tail] if measure.widens else [0.5] * 3
            low, middle, high = np.quantile(scaled, shares)
            ends = [min(low - reach / 3, middle - reach), max(high + reach / 3, middle + reach)]
            least, most = np.exp(ends) if measure.is_ratio else ends
            if measure.wary_below:
                least = max(least, min(measure.wary_below, NEAR * np.quantile(values, tail)))
            ranges[name] = least, most
    centre, spread = {}, {}
    for view in dict.fromkeys(view for moments in patients for view in moments):
        mean, square = np.mean([one[view] for one in patients if view in one], axis=0, dtype=float)
        deviation = np.sqrt((square - mean**2).clip(min=0))
        # The floor keeps a feature that these patients never light from deciding alone.
        floored = deviation + 0.1 * np.median(deviation[deviation > 0] if deviation.any() else 1)
        centre[view], spread[view] = _short(mean), _short(floored)
    # Few patients may leave whole kinds of ordinary ones unseen.
    margin = DISTANCE_MARGIN * (1 + FEW_PATIENTS / len(patients))
    far = np.quantile([_distance(moments, centre, spread) for moments in patients], 1 - tail)
    limit = max(LEAST_LIMIT, margin * far)
    spans = {
        view: span
        for view in centre
        if precomputed and (span := fit_span(np.array([one[view][0] for one in patients])))
    }
    return Gate(ranges=ranges, centre=centre, spread=spread, limit=limit, spans=spans)


def _distance(
    moments: FeatureMoments, centre: Mapping[str, tuple], spread: Mapping[str, tuple]
) -> float:
    views = [view for view in moments if view in centre]
    squares = [np.mean(((moments[view][0] - centre[view]) / spread[view]) ** 2) for view in views]
    return float(np.sqrt(np.mean(squares or [0])))


def _short(values: np.ndarray) -> tuple[float, ...]:
    return tuple(float(f"{value:.6g}") for value in values)
