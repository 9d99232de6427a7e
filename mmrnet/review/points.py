"""Between the viewer's voxels [x, y, z] and a patient's own coordinates."""

from collections.abc import Sequence

import numpy as np

from mmrnet.errors import AnnotationError
from mmrnet.review.records import Point

_FLIP = np.array([-1, -1, 1])  # Between RAS and LPS.


def ras_of(point: Point) -> np.ndarray:
    return _FLIP * point


def voxel_of(point: Point, affine: np.ndarray) -> np.ndarray:
    return np.linalg.solve(affine, [*ras_of(point), 1])[:3]


def point_at(voxel: Sequence[float], affine: np.ndarray) -> Point:
    """Return a voxel's place to a tenth of a millimetre."""
    x, y, z = ((_FLIP * (affine[:3] @ [*voxel, 1])).round(1) + 0.0).tolist()
    return x, y, z


def is_in_body(point: Point, hu_zyx: np.ndarray, affine: np.ndarray) -> bool:
    """Tell whether training would accept a point."""
    from mmrnet.dicom import Volume
    from mmrnet.dicom.annotations.points import check_point

    try:
        check_point(ras_of(point), Volume(hu=hu_zyx.T, affine=affine), "")
    except AnnotationError:
        return False
    return True
