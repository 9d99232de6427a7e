"""Read a point from the markups files of 3D Slicer, `.mrk.json` and the older `.fcsv`."""

import csv
import json
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mmrnet.dicom.annotations.masks import Segment, choose_segment
from mmrnet.dicom.reading.files import brief
from mmrnet.errors import AnnotationError

_TO_RAS = {"RAS": (1, 1, 1), "0": (1, 1, 1), "LPS": (-1, -1, 1), "1": (-1, -1, 1)}
_FCSV_LABEL = 11  # After the id, the position, the orientation and three flags.


def is_markups(point: str) -> bool:
    return point.lower().endswith((".json", ".fcsv"))


def read_markups(path: Path, wanted: str | None, *, has_mask: bool) -> np.ndarray:
    """Return, in RAS mm, the only point of a file, or the one with the wanted number or label.

    Beside a mask, `wanted` names the mask's segment, so a file's only point need not match it.
    """
    read = _fcsv_points if path.suffix.lower() == ".fcsv" else _json_points
    try:
        found = list(read(path.read_text("utf-8-sig", "replace")))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, csv.Error) as error:
        fault = f"it lacks the entry {error}" if isinstance(error, KeyError) else brief(error)
        raise AnnotationError(
            f"{path} cannot be read as a point list of 3D Slicer: {fault}. "
            "Save the point list again as .mrk.json."
        ) from error
    points = {Segment(number, label): place for number, (label, place) in enumerate(found, 1)}
    wanted = None if has_mask and len(points) == 1 else wanted
    return points[choose_segment(list(points), wanted, str(path), "point")]


def _json_points(text: str) -> Iterator[tuple[str, np.ndarray]]:
    for markup in json.loads(text)["markups"]:
        if markup["type"] != "Fiducial":
            raise ValueError(f"it holds a markup of type {markup['type']}")
        if (unit := markup.get("coordinateUnits", "mm")) != "mm":
            raise ValueError(f"its unit is {unit}, not mm")
        for point in markup.get("controlPoints", ()):
            if point.get("positionStatus", "defined") == "defined":
                yield (
                    str(point.get("label", "")),
                    _ras(point["position"], markup["coordinateSystem"]),
                )


def _fcsv_points(text: str) -> Iterator[tuple[str, np.ndarray]]:
    system = re.search(r"(?m)^# *CoordinateSystem *= *(\w+)", text)
    for row in csv.reader(line for line in text.splitlines() if line.strip() and line[0] != "#"):
        yield row[_FCSV_LABEL], _ras(row[1:4], system[1] if system else "not stated")


def _ras(position: list, system: str) -> np.ndarray:
    if system not in _TO_RAS:
        raise ValueError(f"its coordinate system is {system}, and must be LPS or RAS")
    return np.array(position, float).reshape(3) * _TO_RAS[system]
