"""Find the SEG and RTSTRUCT files of an export, and the studies that they were drawn on."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from mmrnet.dicom.annotations.dicom_masks import MODALITIES, open_dicom_mask
from mmrnet.dicom.annotations.identity import Origin, origin_of
from mmrnet.dicom.reading.files import Source
from mmrnet.dicom.reading.studies import Study
from mmrnet.dicom.volume_files.formats import as_image_error
from mmrnet.errors import ImageError

FoundSegment = dict[str, str]  # The options `mask` and `segment` that select it.


class ExportedMasks:
    """Add every study first, because a planning system may file its contours in another."""

    def __init__(self) -> None:
        self._files: dict[tuple, dict[str, list[FoundSegment]]] = defaultdict(dict)
        self._wanted: dict[str, list[tuple]] = {}

    def add(self, study: Study) -> None:
        stacks = [one for one in study.series if one.frames]
        spaces = ["", *(one.frame_of_reference for one in stacks)] if stacks else []
        self._wanted[study.key] = _keys(study, [one.uid for one in stacks], spaces)
        for source in (
            s for one in study.series if one.modality in MODALITIES for s in one.sources
        ):
            uid, origin, segments = _described(source)
            for key in _keys(study, origin.series_uids, [origin.frame_of_reference]):
                self._files[key].setdefault(uid, segments)

    def of(self, study_key: str) -> list[FoundSegment]:
        """Return the segments that were drawn on a study. Copies of a file count once."""
        files = {
            uid: own for key in self._wanted[study_key] for uid, own in self._files[key].items()
        }
        return [one for own in files.values() for one in own]


def holds_only_masks(study: Study) -> bool:
    return all(one.modality in MODALITIES for one in study.series)


def _keys(study: Study, series_uids: Iterable[str], spaces: Iterable[str]) -> list[tuple]:
    """A file is drawn on a series of its patient, or in a frame of reference of its study."""
    return [
        *((study.patient_id, uid) for uid in series_uids if uid),
        *((study.patient_id, study.key, uid) for uid in spaces),
    ]


def _described(source: Source) -> tuple[str, Origin, list[FoundSegment]]:
    try:
        with as_image_error():
            dataset, segments = open_dicom_mask(source)
            names = Counter(one.name.strip().casefold() for one in segments)
            found = []
            for one in segments:  # A name says more than a number, if it selects only this one.
                name = one.name.strip()
                is_clear = names[name.casefold()] == 1 and name[:1].isalpha()
                found.append(
                    {"mask": str(source), "segment": name if is_clear else str(one.number)}
                )
            return dataset.get("SOPInstanceUID") or str(source), origin_of(dataset), found
    except ImageError:  # It may well be the tumour, so it must not leave another as the only one.
        return str(source), Origin(), [{"mask": str(source), "segment": ""}]
