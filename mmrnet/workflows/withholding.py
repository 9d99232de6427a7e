"""A test patient's answers: as given, unaided, and without each of the views that may be absent."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import chain, combinations
from statistics import fmean

from mmrnet.codes import Message
from mmrnet.inference.predictor import Predictor
from mmrnet.inference.scorer import Scores
from mmrnet.model.cases import Preprocessed
from mmrnet.model.clinical import CLINICAL
from mmrnet.model.result import Result
from mmrnet.stats.situations import UNAIDED
from mmrnet.tables import Patient
from mmrnet.workflows.outputs import Tested, path_of

Reading = tuple[Sequence[Preprocessed], Scores] | Message
"""A patient's preprocessed images with their scores, or why there are none."""


def answers(
    model: Predictor,
    patient: Patient,
    split: str,
    given: Reading,
    unaided: Reading | None,
    *,
    subtype: str,
    cells: Mapping[str, str],
) -> Tested:
    """Answer from the reading with the patient's own marks, and from any by the locator."""

    def answer(reading: Reading, absent: Collection[str] = ()) -> Result:
        if isinstance(reading, Message):
            return model.refusal(path_of(patient), reading)
        images, scores = reading
        images = [replace(one, rows=_without(one.rows, absent)) for one in images]
        scores = scores._replace(
            views=_without(scores.views, absent), moments=_without(scores.moments, absent)
        )
        facts = {} if CLINICAL in absent else cells
        return model.result(path_of(patient), images, scores, subtype, facts)

    result, withheld = answer(given), {}
    optional = {**model.preprocessor.optional_views, "the clinical facts": (CLINICAL,)}
    used = [what for what, views in optional.items() if views[0] in result.views]
    for lacking in chain(*(combinations(used, count + 1) for count in range(len(used)))):
        name = " and ".join(what.removeprefix("the ") for what in lacking).replace(" ", "_")
        absent = [view for what in lacking for view in optional[what]]
        withheld[f"without_{name}"] = answer(given, absent)
        if unaided and result.tumour_mark != "locator":
            withheld[f"{UNAIDED}_without_{name}"] = answer(unaided, absent)
    tumours = [one.tumour for one in unaided[0] if one.tumour] if isinstance(unaided, tuple) else []
    hits = [one.is_hit for one in tumours if one.is_hit is not None]
    dice = [one.dice for one in tumours if one.dice is not None]
    return Tested(
        patient,
        split,
        result,
        unaided=answer(unaided) if unaided else None,
        is_hit=all(hits) if hits else None,
        dice=fmean(dice) if dice else None,
        withheld=withheld,
    )


def _without(by_view: Mapping, absent: Collection[str]) -> dict:
    return {view: value for view, value in by_view.items() if view not in absent}
