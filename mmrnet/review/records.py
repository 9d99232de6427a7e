"""What worker processes find out about a study. All of its text is safe to show a blind reader."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from mmrnet.storage import digest

Point = tuple[float, float, float]
"""A place in DICOM patient (LPS) millimetres."""

_OPTIONS = ("study", "series", "mask", "segment", "point", "outlines", "mpp")
_PLAIN_POINT = re.compile(r"-?\d+(\.\d+)?( -?\d+(\.\d+)?){2}")


@dataclass(frozen=True)
class Setup:
    """The recipe's values or the model with which studies are read. `key` stands for either."""

    key: str
    recipe: Mapping[str, Any] | None = None
    model: Path | None = None
    model_id: str = ""
    notices: tuple[str, ...] = ()
    has_close_ups: bool = False


@dataclass(frozen=True, slots=True)
class Request:
    """A study, and how it is to be read.

    A `point` of three plain numbers is no part of `options` or `key`, so that a click does not
    make us read the study again.
    """

    key: str
    path: Path
    options: tuple[tuple[str, str], ...]
    point: Point | None


def request_for(path: Path, cells: Mapping[str, str], settings: str) -> Request:
    """Return the request for a cohort's row. `settings` stands for the recipe and the model."""
    options = {name: cells[name] for name in _OPTIONS if cells.get(name)}
    point = None
    if _PLAIN_POINT.fullmatch(options.get("point", "")):
        x, y, z = map(float, options.pop("point").split())
        point = x, y, z
    return Request(digest([settings, path, options])[:24], path, tuple(options.items()), point)


class Work(NamedTuple):
    """What is wanted of a study: its card, what the viewer opens, or its heatmap."""

    need: Literal["card", "volume", "heatmap"]
    request: Request


class Note(NamedTuple):
    """A reason or a warning, with its code."""

    code: str
    text: str


class Measured(NamedTuple):
    """A figure of the domain gate for one study. The other fields are those of its `Measure`."""

    value: float
    name: str
    unit: str
    reach: float
    is_ratio: bool


class SeriesEntry(BaseModel, frozen=True):
    """A series on the list. `passed_over` says why it was not the one that was read."""

    id: str
    title: str
    details: str
    passed_over: str
    is_stack: bool


class Proposal(BaseModel, frozen=True):
    """A region that the locator takes for a tumour."""

    point: Point
    diameter_mm: float


class Reading(BaseModel, frozen=True):
    """A study as it was read.

    Attributes
    ----------
    problem, mark_problem
        Why training would refuse the images, or the table's mask or point.
    source, facts
        The series or the tiles that are read, and short phrases such as the contrast phase.
    series_id, is_cut_short
        The series that is shown, and whether it can be read only as "cropped on purpose".
    affine, shape_xyz
        The volume's grid in RAS mm, whose axes run to the left, the back and the head.
    mask_point, point
        A place inside the mask, and the table's point unless that is part of the request.
    locator_doubt
        Why the locator would give no single tumour. None if there is no locator.
    pictures
        The files of a slide's pictures, by their captions.
    """

    problem: Note | None = None
    mark_problem: Note | None = None
    warnings: tuple[Note, ...] = ()
    source: str = ""
    facts: tuple[str, ...] = ()
    series: tuple[SeriesEntry, ...] = ()
    series_id: str = ""
    is_cut_short: bool = False
    affine: tuple[tuple[float, ...], ...] = ()
    shape_xyz: tuple[int, ...] = ()
    window_hu: tuple[float, float] = (0, 1)
    mask_point: Point | None = None
    point: Point | None = None
    proposals: tuple[Proposal, ...] = ()
    locator_doubt: str | None = None
    pictures: dict[str, str] = {}
    measures: tuple[Measured, ...] = ()


class Card(BaseModel, frozen=True):
    """What the gallery keeps in memory of a study. `picture` names a file of the store."""

    problem: Note | None = None
    mark_problem: Note | None = None
    warnings: tuple[Note, ...] = ()
    source: str = ""
    facts: tuple[str, ...] = ()
    tumour: Literal["", "mask", "point", "proposal", "none"] = ""
    tumour_doubt: str = ""
    measures: tuple[Measured, ...] = ()
    picture: str = ""


class Heatmap(BaseModel, frozen=True):
    """A model's evidence: as `layers` of a scan, as `pictures`, or why there is none."""

    problem: str = ""
    layers: str = ""
    has_outline: bool = False
    pictures: dict[str, str] = {}
