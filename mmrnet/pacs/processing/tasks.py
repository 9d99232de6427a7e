"""What a worker process is asked: to find the cases under a path, and to score one."""

import heapq
import pickle
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from pydicom import dcmread

from mmrnet.codes import Caution, Message, Reason
from mmrnet.dicom import Study
from mmrnet.dicom.reading.files import Skipped, Source, list_files, stamp_of
from mmrnet.dicom.reading.records import read_record
from mmrnet.errors import ImageError, IncompleteError, ModelError, RecipeError, RunError
from mmrnet.execution import Lost
from mmrnet.hardware import is_out_of_memory
from mmrnet.inference.given import Given, cells_for
from mmrnet.inference.predictor import Predictor
from mmrnet.model.cases import Case, Preprocessed
from mmrnet.model.result import Result
from mmrnet.pacs.eligibility import Order
from mmrnet.pacs.folders import sync
from mmrnet.pacs.ledger.rows import Delivery, Inventory, StudyRecord, needs_delivery
from mmrnet.pacs.processing.holding import ArrivalStatus, Assessment, assess_arrival
from mmrnet.pacs.results.outbox import issued_json, numbered
from mmrnet.pacs.results.sent import SentResult
from mmrnet.storage import digest
from mmrnet.training.cache import fingerprint

_SAMPLED_IMAGES = 16
_CODES = ("ProcedureCodeSequence", "RequestedProcedureCodeSequence")
_DESCRIPTIONS = ("StudyDescription", "RequestedProcedureDescription")


class _WriteError(OSError):
    """A result could not be written, which is no fault of the study."""


class Found(NamedTuple):
    """A case, packed so that an archive's fit in memory, or else why there is none to score.

    `state` goes with `refusal`, and is `killed` if the search for cases was ended from outside.
    `cells` are its clinical facts from the table.
    """

    study: StudyRecord
    identifiers: Mapping[str, str]
    packed: bytes = b""
    refusal: str = ""
    state: str = "refused"
    series_uids: frozenset[str] = frozenset()
    cells: Mapping[str, str] = {}

    def unpack(self) -> Case:
        return pickle.loads(zlib.decompress(self.packed))


class Scored(NamedTuple):
    """What became of a case.

    Attributes
    ----------
    result
        None if the study's earlier result stands.
    content
        A digest of what the result tells a reader.
    delivery
        Its DICOM form, if that was written.
    hold
        Why the study is held. Its result is then a refusal.
    """

    result: Result | None
    assessment: Assessment
    content: str = ""
    facts: Mapping[str, object] = {}
    delivery: Delivery | None = None
    hold: str = ""


@dataclass(frozen=True, kw_only=True)
class Find:
    """Answered with a `Found` for each case under `path`, and each folder of damaged images."""

    path: Path
    stamp: str
    subtype: Given
    facts: Mapping[str, Given]
    time_limit_s: float

    def __call__(self, model: Predictor) -> list[Found]:
        cases = []
        with suppress(ImageError):  # If that is for damage, it is reported below.
            cases = model.finder.find(self.path, {})
        found = (_found(case, self.subtype, cells_for(case.names, self.facts)) for case in cases)
        return [*found, *self._damaged(cases)]

    def set_aside(self, reason: Message, state: str) -> Found:
        """Return the stand-in for whatever lies at a path that could not be searched."""
        study = StudyRecord(_key(self.path), self.path, self.stamp)
        return Found(study, {}, refusal=reason, state=state)

    def _damaged(self, cases: Sequence[Case]) -> Iterator[Found]:
        files = {str(file) for case in cases for file in case.files}
        above = {folder for case in cases for folder in case.path.parents}
        own = {case.path for case in cases} - above  # Folders that hold nobody else's.
        taken = {file.parent for case in cases if case.path.is_dir() for file in case.files}
        for file in list_files(self.path, {}) if self.path.exists() else ():
            source = file.source if isinstance(file, Skipped) else file
            if source.path in files:
                continue
            path = Path(source.path)
            is_whole = path.suffix.lower() == ".zip" or path == self.path or path.is_dir()
            place = path if is_whole else path.parent
            if place in taken or not own.isdisjoint(path.parents):
                continue
            if isinstance(record := read_record(file), Skipped) and record.damage:
                taken.add(place)
                text = f"{source} {record.damage}. Export the study again."
                reason = Message(Reason.UNREADABLE, text)
                yield Found(StudyRecord(_key(place), place, digest(source)), {}, refusal=reason)


@dataclass(frozen=True, kw_only=True)
class Score:
    """Answered with `Scored`, or with None if the files have changed since they were found.

    If the result differs from `last`, it is written as DICOM to `folder`, if one is given.
    A study that may not be all here is held, unless `is_final` says that its time has run out.
    """

    found: Found
    subtype: Given
    folder: Path | None
    last: Delivery | None
    arrival: ArrivalStatus
    earlier: Inventory | None
    is_deleted: bool
    is_final: bool
    time_limit_s: float

    def __call__(self, model: Predictor) -> Scored | None:
        case = self.found.unpack()
        preprocessed: Preprocessed | ImageError
        try:
            preprocessed = model.preprocessor.preprocess(case)
        except ImageError as error:
            preprocessed = error
        assessment = Assessment()
        if isinstance(study := case.content, Study) and study.study_uids:
            earlier, is_deleted = self.earlier, self.is_deleted
            assessment = assess_arrival(
                model, study, preprocessed, self.arrival, earlier=earlier, is_deleted=is_deleted
            )
        if _stamp(case, self.subtype, self.found.cells) != self.found.study.stamp:
            return None
        doubt = assessment.fault or assessment.awaited
        hold = "" if self.is_final or assessment.is_superfluous else doubt
        is_refused = assessment.fault or (doubt and isinstance(preprocessed, ImageError))
        if assessment.is_superfluous or (assessment.is_intact and (hold or is_refused)):
            return Scored(None, assessment, hold=hold)
        if hold:
            reason = Message(Reason.INCOMPLETE, hold)
            refusal = model.refusal(str(case.path), reason, case.identifiers)
            return Scored(refusal, assessment, hold=hold)
        if assessment.fault:
            preprocessed = IncompleteError(assessment.fault)
        try:
            return self._scored(model, case, preprocessed, assessment)
        except OSError as error:
            why = error.strerror or "A result could not be written"
            raise _WriteError(error.errno, why) from None

    def _scored(
        self,
        model: Predictor,
        case: Case,
        preprocessed: Preprocessed | ImageError,
        assessment: Assessment,
    ) -> Scored:
        pixels, facts = "", {}
        if isinstance(preprocessed, ImageError):
            result = model.refusal(str(case.path), preprocessed.reason, case.identifiers)
        else:
            result, scores = model.predict_preprocessed(
                case, preprocessed, subtype=self.subtype, facts=self.found.cells
            )
            if assessment.awaited and result.status == "ok":
                warning = Message(Caution.MAY_BE_INCOMPLETE, assessment.awaited)
                result = replace(result, warnings=(*result.warnings, warning))
            pixels = fingerprint(preprocessed.pixels)
            # A model of the tumour knows its own patients by the whole body, and not by a crop.
            whole = preprocessed.source_hashes[0] if preprocessed.tumour else pixels
            facts = {**preprocessed.facts, "fingerprint": whole}
        # Rounded, so that another processor's last bits do not count as a change.
        figure = result.probability and round(result.probability, 3)
        study, last = self.found.study, self.last
        # Nor do images that played no part. A ledger of format 1 does not say which did.
        is_alike = last and not last.grounds and last.pixels in (pixels, "")
        images = last.images if last and is_alike else study.images
        content = digest([model.id, study.key, images, result.status, result.call, figure])
        scored = Scored(result, assessment, content, facts)
        if not (self.folder and needs_delivery(result.status, content, last)):
            return scored

        from mmrnet.pacs.results.key_images import key_images
        from mmrnet.pacs.results.writing import write_results

        picture = shown = None
        if isinstance(preprocessed, Preprocessed) and result.status == "ok":
            picture = key_images(model.preprocessor, preprocessed, model.evidence(scores))
            shown = preprocessed
        files = write_results(
            result,
            case.content,
            self.folder,
            positive=model.manifest.classes.positive,
            picture=picture,
            preprocessed=shown,
            replaces=SentResult.model_validate_json(last.issued) if last and last.issued else None,
        )
        if not files:
            return scored
        issued = issued_json(numbered(files))
        sync(self.folder, self.folder.parent)
        content = digest([model.id, study.key, study.images, result.status, result.call, figure])
        name = self.folder.name
        delivery = Delivery(study.key, model.id, study.images, content, name, pixels, issued)
        return scored._replace(content=content, delivery=delivery)


def image_hashes(case: Case) -> set[str]:
    """Return a short hash of the UID of each CT image of a case."""
    series = case.content.series if isinstance(case.content, Study) else ()
    uids = {frame.sop_uid for one in series for frame in one.frames} - {""}
    return {digest(uid)[:12] for uid in uids}


def perform(model: Predictor, task: Find | Score) -> object:
    """Return a task's answer, or `Lost` if it raises. A fault of the model or disk ends all."""
    try:
        return task(model)
    except (ModelError, RecipeError, RunError, _WriteError):
        raise
    except Exception as error:  # Decoders raise errors of many types on damage.
        if is_out_of_memory(error):
            return Lost("ran out of memory")
        return Lost(f"failed with {type(error).__name__}")


def _key(*identity: object) -> str:
    return digest(identity)[:16]


def cells_stamp(cells: Mapping[str, str]) -> str:
    """Return the part of a study's stamp, after any colon, that changes with its clinical facts."""
    return digest(dict(cells))[:16] if cells else ""


def _stamp(case: Case, subtype: Given, cells: Mapping[str, str]) -> str:
    if not isinstance(subtype, str):
        subtype = {name: subtype[name] for name in case.names if name in subtype}
    files = digest([subtype, [(file, stamp_of(str(file))) for file in case.files]])
    return f"{files}:{cells_stamp(cells)}" if cells else files


def _found(case: Case, subtype: Given, cells: Mapping[str, str]) -> Found:
    patient, uid = (case.identifiers.get(name, "") for name in ("patient_id", "study_uid"))
    key = _key(patient, uid) if uid else _key(patient, case.path, case.options)
    study = StudyRecord(key, case.path, _stamp(case, subtype, cells), uid)
    series_uids = frozenset[str]()
    if isinstance(case.content, Study):
        series_uids = frozenset(series.uid for series in case.content.series)
        frames = [frame for series in case.content.series for frame in series.frames]
        images = sorted({(frame.sop_uid, frame.number) for frame in frames})
        study = study._replace(
            images=digest(images),
            image_count=len(images),
            date=str(case.content.date or ""),
            sample=" ".join(heapq.nsmallest(_SAMPLED_IMAGES, image_hashes(case))),
            order=_order(case.content, frames[0].source) if frames and uid else None,
        )
    with suppress(OSError):  # A file has gone, which its stamp shows.
        changed_ns = max((file.stat().st_ctime_ns for file in case.files), default=0)
        study = study._replace(changed_ns=changed_ns)
    packed = zlib.compress(pickle.dumps(case), 1)
    return Found(study, dict(case.identifiers), packed, series_uids=series_uids, cells=cells)


def _order(study: Study, image: Source) -> Order:
    codes, descriptions = [], [study.description]
    # pydicom raises errors of many types on damage. What it cannot read makes nobody eligible.
    with suppress(Exception), image.open() as stream:
        tags = [*_CODES, *_DESCRIPTIONS, "RequestAttributesSequence"]
        header = dcmread(stream, stop_before_pixels=True, force=True, specific_tags=tags)
        for part in (header, *header.get("RequestAttributesSequence", ())):
            items = [item for keyword in _CODES for item in part.get(keyword, ())]
            codes += [str(item.get("CodeValue") or item.get("LongCodeValue")) for item in items]
            descriptions += [str(item.get("CodeMeaning") or "") for item in items]
            descriptions += [str(part.get(keyword) or "") for keyword in _DESCRIPTIONS]
    return Order(study.accession, codes, sorted(set(descriptions) - {""}))
