"""Find the slices that a damaged identifier has put in a series or a study of their own."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import product

from mmrnet.codes import Caution, Message, Reason
from mmrnet.dicom.reading.geometry import can_stack
from mmrnet.dicom.reading.header import Header
from mmrnet.dicom.reading.series import Series

_COMPANIONS = ("CT", "SR", "PR", "KO", "OT", "SC", "DOC")  # These may share a CT series' UID.


class LoneFiles:
    """The files that are alone in their series, by folder and by each of their two UIDs."""

    def __init__(self, headers: Iterable[Header]) -> None:
        self._headers: dict[tuple[str, str], list[Header]] = defaultdict(list)
        for header in headers:
            for uid in (header.study.uid, header.series.uid):
                self._headers[header.source.folder, uid].append(header)

    def checked(self, series: Series, study_uid: str) -> Series:
        """Mark a series as damaged if such a file is its slice, and warn if one may be."""
        if series.problem or series.slices < 3:
            return series
        keys = product({frame.source.folder for frame in series.frames}, (series.uid, study_uid))
        near = {header.source: header for key in keys for header in self._headers.get(key, ())}
        for source, header in sorted(near.items()):
            tags = header.series
            same_uid = bool(tags.uid) and tags.uid == series.uid
            same_number = tags.number is not None and tags.number == series.number
            if _is_slice_of(header, series, same_number=same_number):
                text = f"{source} fits the series but its identifiers differ"
                return series.with_damage(Message(Reason.UNREADABLE, text))
            if (same_uid or same_number) and tags[:3] != (series.uid, series.number, "CT"):
                text = f"Dropped {source}, which may be a slice with a damaged header."
                note = Message(Caution.IMAGES_SKIPPED, text)
                series = replace(series, notes=(*series.notes, note))
        return series


def _is_slice_of(header: Header, series: Series, *, same_number: bool) -> bool:
    tags, own = header.series, series.frames[0]
    if not header.frames:
        return same_number and tags.uid == series.uid and tags.modality not in _COMPANIONS
    frame = header.frames[0]
    is_alike = same_number or frame.thickness == own.thickness or frame.image_type == own.image_type
    return is_alike and series.lacks(frame) and can_stack(frame, own)
