"""Which DICOM image each slice of a preprocessed volume comes from."""

import numpy as np

from mmrnet.ct.steps import Scan
from mmrnet.dicom.reading.geometry import axes_of, slice_locations
from mmrnet.dicom.reading.series import Series


def image_names(series: Series, scan: Scan) -> tuple[str, ...]:
    """Return the series and image number of the image nearest to the middle of each slice."""
    frames = [(part, frame) for part in series.parts or (series,) for frame in part.frames]
    normal = axes_of([frames[0][1]])[2]
    depths_mm = slice_locations([frame for _, frame in frames], normal)
    depth, height, width = scan.voxels.shape
    middles = [[(width - 1) / 2, (height - 1) / 2, z, 1] for z in range(depth)]
    wanted_mm = (middles @ scan.affine[:3].T * [-1, -1, 1]) @ normal
    is_multiframe = any(frame.number for _, frame in frames)
    names = []
    for nearest in np.abs(wanted_mm[:, None] - depths_mm).argmin(axis=1):
        part, frame = frames[nearest]
        numbers = {
            "series": part.number,
            "image": frame.instance,
            "frame": frame.number + 1 if is_multiframe else None,
        }
        names.append(", ".join(f"{name} {n}" for name, n in numbers.items() if n is not None))
    return tuple(names)
