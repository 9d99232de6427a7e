"""Count the images that a DICOMDIR lists for each series."""

import warnings
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache

from pydicom import Dataset, dcmread

from mmrnet.dicom.reading.files import Source


@lru_cache(maxsize=8)
def listed_images(dicomdir: Source) -> Counter[str]:
    """Return the counts by series UID. A directory that cannot be read lists nothing."""
    try:
        with warnings.catch_warnings(action="ignore"), dicomdir.open() as stream:
            return Counter(dict(_counts(dcmread(stream).DirectoryRecordSequence)))
    except Exception:  # pydicom raises errors of many types on damage.
        return Counter()


def _counts(records: list[Dataset]) -> Iterator[tuple[str, int]]:
    by_offset = {record.seq_item_tell: record for record in records}
    for series in records:
        if series.DirectoryRecordType == "SERIES" and series.get("SeriesInstanceUID"):
            images = set()
            offset = series.OffsetOfReferencedLowerLevelDirectoryEntity
            while (record := by_offset.pop(offset, None)) is not None:
                if record.DirectoryRecordType == "IMAGE" and record.get("RecordInUseFlag") != 0:
                    images.add(record.get("ReferencedSOPInstanceUIDInFile") or offset)
                offset = record.OffsetOfTheNextDirectoryRecord
            yield str(series.SeriesInstanceUID), len(images)
