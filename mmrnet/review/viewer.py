"""What the viewer is told about one study, and the corrections that it sends back."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, FiniteFloat

from mmrnet.errors import MmrnetError
from mmrnet.review import planes
from mmrnet.review.doubts import doubts_about
from mmrnet.review.gallery import Gallery, State, picture_address
from mmrnet.review.points import is_in_body, point_at, voxel_of
from mmrnet.review.records import Card, Point, Reading, Request, Work, request_for
from mmrnet.review.store import LAYERS, Stored
from mmrnet.tables.cohorts.corrections import Action

WAIT_S = 0.3  # After this the browser asks again, so that no request holds a thread for long.
_POLL_S = 0.03
_CROPPED = ":cropped"


class RefusedError(MmrnetError):
    """A correction was not saved, and the message tells the reader why."""


class Change(BaseModel, frozen=True, extra="forbid"):
    """A correction as the browser sends it. `scan` is the key of the images that were on show."""

    action: Action
    scan: str = ""
    text: str = ""
    voxel: tuple[FiniteFloat, FiniteFloat, FiniteFloat] | None = None


class Viewer:
    """Opens studies, and saves what `reader` corrects in them."""

    def __init__(self, gallery: Gallery, reader: str) -> None:
        self._gallery, self._preparation, self.reader = gallery, gallery.preparation, reader

    def open(self, number: int, series: str, following: Sequence[int]) -> dict[str, Any]:
        """Return a study, or only its card while it is being read. Begin to read the next ones.

        With `series`, another series is shown than the one that is in use.
        """
        state, *others = self._gallery.states([number, *following])
        work = Work("volume", self._other_series(state, series) if series else state.request)
        volumes = [Work("volume", one.request) for one in others]
        cards = [Work("card", one.request) for one in others]
        self._preparation.want("next", [*volumes, *cards])

        deadline, stored = time.monotonic() + WAIT_S, self._preparation.opened(work.request.key)
        while not (stored or self._preparation.failure(work)) and time.monotonic() < deadline:
            self._preparation.want("open", [work])
            time.sleep(_POLL_S)
            stored = self._preparation.opened(work.request.key)
        (state,), failure = self._gallery.states([number]), self._preparation.failure(work)
        if (stored or failure) and not state.is_ready:
            self._preparation.want("open", [Work("card", state.request)])
        answer = {"card": state.to_dict(), "study": None}
        reading = stored.reading() if stored else failure and Reading(problem=failure)
        if reading:
            answer["study"] = _study(work.request, stored, reading)
        return answer

    def peek(self, number: int) -> dict[str, Any] | None:
        """Return a study if it has been read, without asking for any work."""
        (state,) = self._gallery.states([number])
        stored = self._preparation.opened(state.request.key)
        reading = stored.reading() if stored else None
        return _study(state.request, stored, reading) if reading else None

    def heatmap(self, number: int, following: Sequence[int]) -> dict[str, Any] | None:
        """Return the evidence of the run's model, or None while that is being made."""
        state, *others = self._gallery.states([number, *following[:1]])
        if not self._gallery.setup.model:
            return {"notes": ["To see heatmaps, start the review with the run's model as --model."]}
        works = [Work("heatmap", one.request) for one in (state, *others)]
        self._preparation.want("heatmap", works)
        if failure := self._preparation.failure(works[0]):
            return {"notes": [f"There is no heatmap. {failure.text}"]}
        stored = self._preparation.stored(state.request.key)
        if not (heatmap := stored and stored.heatmap(state.request.point)):
            return None
        score = state.entry.score
        notes = {
            f"There is no heatmap. {heatmap.problem}": heatmap.problem,
            "The heatmap is of another model than the one that gave this score.": score
            and score.model not in ("", self._gallery.setup.model_id),
            "The heatmap is of the corrected study. The score is as the run gave it.": (
                state.review.series or state.review.point
            ),
        }
        return {
            "notes": [note for note, applies in notes.items() if applies],
            "layers": heatmap.layers,
            "hasOutline": heatmap.has_outline,
            "pictures": [[k, picture_address(stored, v)] for k, v in heatmap.pictures.items()],
        }

    def plane(self, key: str, axis: int, index: int, heatmap: str) -> bytes:
        """Return a packed plane. Raises `LookupError` or `OSError` if there is no such plane."""
        if not (stored := self._preparation.stored(key)):
            raise LookupError(key)
        layers = planes.load_layers(stored.file(LAYERS))
        if heatmap and self._gallery.roster.run:
            layers = layers | planes.load_layers(stored.file(heatmap))
        return planes.packed_plane(planes.load_volume(stored.volume), layers, axis, index)

    def picture(self, key: str, name: str) -> Path:
        """Return a picture's file. Those of scores are shown only in the review of a run."""
        stored = self._preparation.stored(key) or self._preparation.recalled(key)
        if not stored or (name.startswith("heat") and not self._gallery.roster.run):
            raise LookupError(key)
        return stored.file(name)

    def correct(self, number: int, change: Change) -> None:
        """Check a correction against the images, and return once it is on the disk."""
        (state,) = self._gallery.states([number])
        if change.action == Action.CHECKED and state.review.is_checked:
            return  # The reader went on before the last correction was confirmed.
        value = change.text if change.action == Action.EXCLUDE else ""
        if change.action == Action.SERIES:
            value = self._checked_series(state, change)
        elif change.action in (Action.POINT, Action.PROPOSAL):
            value = " ".join(f"{mm:.1f}" for mm in self._checked_point(state, change))
            if value == state.review.point:  # As after a double click.
                return
        run = self._gallery.roster.run or ""
        try:
            self._gallery.corrections.add(
                state.entry.row.name, change.action, value, who=self.reader, scores_seen_in=run
            )
        except ValueError as error:
            raise RefusedError(f"{str(error).capitalize()}.") from None
        self._preparation.add(self._gallery.states([number])[0].request)

    def _other_series(self, state: State, series: str) -> Request:
        """Return the request that choosing a series would lead to."""
        row = state.entry.row
        return request_for(row.path, {**row.cells, "series": series}, self._gallery.setup.key)

    def _checked_series(self, state: State, change: Change) -> str:
        # A series that is cut short is accepted while it is on show without having been named.
        shown = (self._other_series(state, change.text), state.request)
        stored = self._preparation.stored(change.scan)
        reading = stored.reading() if stored and change.scan in (one.key for one in shown) else None
        if not (reading and reading.affine and reading.series_id == change.text):
            raise RefusedError("This series cannot be read, so it cannot be used.")
        if reading.problem and not reading.is_cut_short:
            raise RefusedError(f"Training would refuse this series. {reading.problem.text}")
        return change.text + _CROPPED * reading.is_cut_short

    def _checked_point(self, state: State, change: Change) -> Point:
        stored = self._preparation.stored(change.scan)
        reading = stored.reading() if stored and stored.can_be_opened() else None
        # A click drops the table's mask, which changes the key but not the images.
        row, key = state.entry.row, self._gallery.setup.key
        states = (replace(state.review, point=point) for point in ("", "0 0 0"))
        in_use = [request_for(row.path, one.applied_to(row.cells), key).key for one in states]
        if change.scan not in in_use or not (stored and reading and reading.affine):
            raise RefusedError(
                "The images on show are no longer those in use. Open the patient again."
            )
        affine = np.array(reading.affine)
        point = change.voxel and point_at(change.voxel, affine)
        if not (point and is_in_body(point, planes.load_volume(stored.volume), affine)):
            raise RefusedError("That place is outside the body.")
        return point


def _study(request: Request, stored: Stored | None, reading: Reading) -> dict[str, Any]:
    """Return a reading for the browser, with its places as voxels [x, y, z]."""
    own = Card(
        problem=reading.problem, mark_problem=reading.mark_problem, warnings=reading.warnings
    )
    study = {
        "key": request.key,
        "doubts": doubts_about(own, {}),
        "series": [one.model_dump() for one in reading.series],
        "source": reading.source,
        "facts": reading.facts,
        "isRefused": bool(reading.problem),
        "seriesId": reading.series_id,
        "isCutShort": reading.is_cut_short,
        "isUsable": bool(reading.affine) and (reading.is_cut_short or not reading.problem),
        "pictures": [[k, picture_address(stored, v)] for k, v in reading.pictures.items()],
        "scan": None,
    }
    if reading.affine:
        affine = np.array(reading.affine)

        def voxel(point: Point | None) -> list[float] | None:
            return voxel_of(point, affine).tolist() if point else None

        study["scan"] = {
            "shape": reading.shape_xyz,
            "affine": (affine[:3] * [[-1], [-1], [1]]).tolist(),
            "spacing": np.linalg.norm(affine[:3, :3], axis=0).tolist(),
            "sides": planes.side_marks(affine),
            "window": reading.window_hu,
            "mask": voxel(reading.mask_point),
            "point": voxel(request.point or reading.point),
            "proposals": [
                {"voxel": voxel(one.point), "diameter": one.diameter_mm}
                for one in reading.proposals
            ],
        }
    return study
