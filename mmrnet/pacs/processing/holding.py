"""Decides whether a study has arrived in full, and whether its earlier result still holds."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, cast

from mmrnet.codes import Reason
from mmrnet.dicom import Study, read_ct
from mmrnet.dicom.reading.files import list_files
from mmrnet.dicom.reading.header import Header
from mmrnet.dicom.reading.phase_tags import TIMED_PHASES, phase_in_words, plain_words
from mmrnet.dicom.reading.records import read_record
from mmrnet.dicom.reading.series import Series
from mmrnet.dicom.selection.choice import SelectionRules, choose_series
from mmrnet.dicom.selection.region import regions_of
from mmrnet.errors import ImageError, IncompleteError
from mmrnet.inference.predictor import Predictor
from mmrnet.model.cases import Preprocessed
from mmrnet.pacs.ledger.rows import Inventory
from mmrnet.training.cache import fingerprint

if TYPE_CHECKING:
    from mmrnet.ct.recipe import CtRecipe

FEWEST_SLICES = 3  # A series of fewer images is a scout or a screenshot.

_NOT_AXIAL_SLICES = re.compile(
    r"\b(cor|sag|coronal\w*|sagitt?al\w*|mip|vrt|scout|topogram\w*|surview|locali[sz]er"
    r"|dose (report|info)|patient protocol|(pre)?monitoring|smart prep)\b"
)
_REMEDY = "If the rest does not come, send the whole study again."
_NO_USABLE_SERIES = "No series that the model can use has come yet."
_WIDER_SHARE = 1.25

_Slices = dict[str, set[str]]


class ArrivalStatus(NamedTuple):
    """What the PACS and the receiver know about the arrival of a study.

    Attributes
    ----------
    counts, descriptions
        The archive's, by series UID. `counts` is None if it gives none or could not be asked.
    transfer
        Why the spool knows that images are missing.
    """

    counts: Mapping[str, int] | None = None
    descriptions: Mapping[str, str] = {}
    transfer: str | None = None
    is_unreachable: bool = False


class Assessment(NamedTuple):
    """Whether a study is complete, and what follows for its earlier result.

    Attributes
    ----------
    fault
        Why its images must give no call. Unless more come, it is refused.
    awaited
        What may yet come. If it does not, the study is answered as it is.
    was_partial
        The earlier answer was made from a part of its series.
    is_intact
        Nothing speaks against the earlier answer, so no refusal need take its place.
    is_superfluous
        These are late images beside an answer that they do not improve on.
    """

    inventory: Inventory | None = None
    fault: str = ""
    awaited: str = ""
    was_partial: bool = False
    is_intact: bool = False
    is_superfluous: bool = False


def _short_hash(*values: object) -> str:
    return hashlib.blake2s(repr(values).encode(), digest_size=3).hexdigest()


def shortfall(inventory: Inventory, counts: Mapping[str, int] | None) -> str:
    """Say so if the archive has more images of the series behind an answer than were scored."""
    for uid in inventory.slices if inventory.pixels and counts else ():
        here, there = inventory.files.get(uid, 0), (counts or {}).get(uid, 0)
        if here < there:
            return f"Only {here} of the {there} images of its series in the PACS came. {_REMEDY}"
    return ""


def assess_arrival(
    model: Predictor,
    study: Study,
    preprocessed: Preprocessed | ImageError,
    arrival: ArrivalStatus,
    *,
    earlier: Inventory | None,
    is_deleted: bool,
) -> Assessment:
    """Judge a DICOM study. `is_deleted` says that we deleted the images behind `earlier`."""
    rules = cast("CtRecipe", model.recipe).ct.selection
    here, files = _slices(study), _files(study)
    before = {uid: set(text.split()) for uid, text in earlier.slices.items()} if earlier else {}
    lacking = {uid for uid, slices in before.items() if not slices <= here.get(uid, set())}
    known = dict(Counter(earlier.files) | Counter(files)) if earlier and is_deleted else files
    gone = lacking if is_deleted else set()
    sequels = {one.id for one in study.series if gone and earlier and _continues(one, earlier)}
    was_partial = is_intact = False
    if earlier and earlier.pixels:
        has_grown = any(not here.get(uid, set()) <= slices for uid, slices in before.items())
        was_partial = has_grown or bool(sequels or shortfall(earlier, arrival.counts))
        is_intact = not was_partial and (is_deleted or not lacking)
    seen = {uid: here.get(uid, set()) | before[uid] for uid in gone}
    unanswered = Inventory(_packed(here | seen), known)
    if earlier:
        unanswered = unanswered._replace(span_mm=earlier.span_mm, scan=earlier.scan)
    assessment = Assessment(unanswered, was_partial=was_partial, is_intact=is_intact)

    # The archive's counts can show that a broken transfer cut no series short. A series of which
    # nothing came is then awaited like any other, since it may never be routed here.
    counts = arrival.counts or {}
    is_mirrored = bool(counts) and all(counts.get(uid) == known.get(uid) for uid in here)
    transfer = f"{arrival.transfer} {_REMEDY}" if arrival.transfer and not is_mirrored else ""
    deleted = "More images came after its others had been deleted. Send the whole study again."
    if isinstance(preprocessed, ImageError):
        fault = transfer
        if isinstance(preprocessed, IncompleteError):
            fault = f"{preprocessed.missing} {_REMEDY}"
        if gone and is_intact:
            may_improve = fault and here.keys() - before
            return assessment._replace(fault=fault, is_superfluous=not may_improve)
        awaited = _NO_USABLE_SERIES if _lacks_a_series(study, rules) else ""
        # Only the main series is searched for the tumour, so no other phase can change this answer.
        is_searched = preprocessed.reason.code in (Reason.NO_TUMOUR, Reason.SEVERAL_TUMOURS)
        has_phase = is_searched and any(one.phase == rules.phase for one in study.series)
        awaited = awaited or _awaited_series(
            study, known, arrival, phases=[rules.phase] * has_phase
        )
        return assessment._replace(fault=deleted if gone else fault, awaited=awaited)

    inventory = _answer(study, preprocessed, here, known)
    if earlier and is_intact and inventory.pixels == earlier.pixels:
        return assessment._replace(inventory=inventory)
    is_sequel = preprocessed.identifiers["series"] in sequels
    is_fragment = is_sequel or not gone.isdisjoint(inventory.slices)
    is_no_better = earlier and (is_fragment or not _is_better(inventory, earlier, rules))
    if is_intact and gone and is_no_better:
        return assessment._replace(is_superfluous=True)
    if fault := deleted if is_fragment else shortfall(inventory, arrival.counts) or transfer:
        return assessment._replace(fault=fault)
    acquisition = model.manifest.acquisition
    rejection_reason = model.preprocessor.rejection_reason(preprocessed.facts, acquisition)
    awaited = _NO_USABLE_SERIES if rejection_reason else ""
    is_early = (inventory.phase, rules.phase) == ("arterial", "portal venous")
    if not awaited and is_early and rules.phase in acquisition.get("phase", {}):
        awaited = "Its arterial series has come, and no portal venous one."
    further = _further_phases(model)
    if lacked := [one for one in further if further[one] in preprocessed.absent]:
        awaited = (
            awaited or f"No usable {' or '.join(lacked)} series has come, which the model reads."
        )
    phases = [rules.phase, *further] if inventory.phase == rules.phase else []
    awaited = awaited or _awaited_series(study, known, arrival, phases=phases)
    return assessment._replace(inventory=inventory, awaited=awaited)


def _further_phases(model: Predictor) -> dict[str, str]:
    """Return each further phase that some variant of the model reads, with one of its views."""
    if not (optional := model.preprocessor.optional_views):
        return {}
    used = {view for variant in model.manifest.variants for view in variant.views}
    phases = zip(cast("CtRecipe", model.recipe).ct.tumour.phases, optional.values(), strict=True)
    return {phase: views[0] for phase, views in phases if views[0] in used}


def _parts(series: Series) -> tuple[Series, ...]:
    return series.parts or (series,)


def _slices(study: Study) -> _Slices:
    """A slice goes by its place, since a PACS may send it again under a new instance UID."""
    slices: _Slices = defaultdict(set)
    for part in (part for series in study.series for part in _parts(series)):
        for frame in part.frames:
            place = [round(mm, 1) + 0.0 for mm in frame.position or ()]
            slices[part.uid].add(_short_hash(place, frame.acquisition))
    return dict(slices)


def _packed(slices: _Slices) -> dict[str, str]:
    return {uid: " ".join(sorted(own)) for uid, own in slices.items()}


def _files(study: Study) -> dict[str, int]:
    """Count as an archive does: a stack leaves out localisers and copies, and this does not."""
    instances: dict[str, set[object]] = defaultdict(set)
    for source in (source for file in study.files for source in list_files(file, {})):
        header = read_record(source)
        if isinstance(header, Header) and header.study.uid in study.study_uids:
            name = header.frames[0].sop_uid if header.frames else ""
            instances[header.series.uid].add(name or header.source)
    return {uid: len(own) for uid, own in instances.items()}


def _answer(
    study: Study, preprocessed: Preprocessed, here: _Slices, files: dict[str, int]
) -> Inventory:
    chosen = next(one for one in study.series if one.id == preprocessed.identifiers["series"])
    return Inventory(
        slices=_packed({part.uid: here[part.uid] for part in _parts(chosen)}),
        files=files,
        pixels=fingerprint(preprocessed.pixels),
        phase=str(preprocessed.facts.get("phase", "")),
        span_mm=_span_mm(chosen),
        scan=_scan(chosen),
    )


def _span_mm(series: Series) -> tuple[float, float]:
    heights = [frame.position[2] for frame in series.frames if frame.position]
    return min(heights), max(heights)


def _scan(series: Series) -> str:
    made = series.frame_of_reference, series.plane, series.kernel, series.thickness_mm
    is_abdomen = "abdomen" in (regions_of(series) or {"abdomen"})
    return _short_hash(*made, series.original, series.kind, series.phase, is_abdomen)


def _continues(late: Series, earlier: Inventory) -> bool:
    """Tell whether a series goes on where the scored one ends, as a second part of one scan."""
    if late.slices < FEWEST_SLICES or not late.frames or _scan(late) != earlier.scan:
        return False
    (low, high), (first, last) = _span_mm(late), earlier.span_mm
    overlap_mm = min(high, last) - max(low, first)
    return -2.1 * (late.step_mm or 0) <= overlap_mm < min(high - low, last - first) / 2


def _is_better(late: Inventory, earlier: Inventory, rules: SelectionRules) -> bool:
    """Choose between two series, of which the earlier is known only by its inventory."""
    if (late.phase == rules.phase) != (earlier.phase == rules.phase):
        return late.phase == rules.phase
    (low, high), (first, last) = late.span_mm, earlier.span_mm
    covers_it = min(high, last) - max(low, first) >= 0.9 * (last - first)
    return late.phase == earlier.phase and covers_it and high - low > _WIDER_SHARE * (last - first)


def _lacks_a_series(study: Study, rules: SelectionRules) -> bool:
    """Tell whether a CT study was refused for what it lacks, as a lone scout is."""
    try:
        choose_series(study, rules)
    except ImageError:
        own = [one for one in study.series if one.modality == "CT"]
        return bool(own) and not any(one.damaged for one in own)
    with suppress(ImageError):
        return read_ct(study, rules=rules).enhanced is False
    return False


def _awaited_series(
    study: Study, files: Mapping[str, int], arrival: ArrivalStatus, *, phases: Collection[str]
) -> str:
    """Say so if the archive has more of a series that might be chosen.

    `phases` are those that the model reads if a series of its main one is here, and else none.
    """
    is_multiframe = any(frame.number for one in study.series for frame in one.frames[:2])
    reformats = {one.uid for one in study.series if one.plane not in ("", "axial")}
    missing = 0
    for uid, count in (arrival.counts or {}).items():
        description = arrival.descriptions.get(uid, "")
        named = phase_in_words(description)
        is_no_rival = (
            (count < FEWEST_SLICES and not is_multiframe)
            or uid in reformats
            or _NOT_AXIAL_SLICES.search(plain_words(description))
            or (phases and named not in phases and named in (*TIMED_PHASES, "unenhanced"))
        )
        missing += count > files.get(uid, 0) and not is_no_rival
    if not missing:
        return ""
    return f"{missing} series that the PACS has of this study had not come, or not in full."
