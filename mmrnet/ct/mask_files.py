"""Telling a mask that lies beside its study from a scan."""

import re
from pathlib import Path

from mmrnet.dicom import Study

__all__ = ["is_named_as_mask"]

_MASK_NAME = re.compile(r"(?<![a-z])(seg|segmentation|mask|label|roi|voi)s?(?![a-z])", re.I)


def is_named_as_mask(study: Study, name: Path) -> bool:
    is_volume_file = all(not one.frames for one in study.series) and not study.study_uid
    return is_volume_file and bool(_MASK_NAME.search(f"{name.parent.name}/{name.name}"))
