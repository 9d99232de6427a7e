"""Place parallel slices on a regular grid, from their positions and orientation alone.

Everything is in DICOM's LPS millimetres, except `Grid.affine`, which maps to RAS.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mmrnet.dicom.reading import limits
from mmrnet.dicom.reading.header import Frame
from mmrnet.dicom.reading.hounsfield import AIR_HU

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
SAME_POSITION_MM = 0.03
_ROUNDING_MM = 0.11  # Positions may be rounded to one decimal.
_ROUNDING_COSINE = 1.5e-3  # Directions may be rounded to three.
_GAP_STEPS, _GAP_MM = 3, 10.0


@dataclass(frozen=True, kw_only=True, eq=False)
class Grid:
    """The regular grid of a stack, and where each slice truly lies in it."""

    shape_zyx: tuple[int, int, int]
    affine: np.ndarray  # From voxel [x, y, z] to RAS mm.
    step_mm: float
    places_xyz: np.ndarray  # Each slice's first pixel, in voxels of the grid.
    scales_xy: np.ndarray  # The size of each slice's pixels, in voxels of the grid.
    notes: tuple[str, ...]  # Why the stack must be resampled. Empty if it need not be.
    has_hole: bool


def has_geometry(frame: Frame) -> bool:
    if frame.position is None or frame.orientation is None or frame.spacing is None:
        return False
    a, b, c, d, e, f = frame.orientation
    errors = (a * a + b * b + c * c - 1, d * d + e * e + f * f - 1, a * d + b * e + c * f)
    return (
        all(abs(error) < 0.02 for error in errors)
        and all(limits.MIN_SPACING_MM <= mm <= limits.MAX_SPACING_MM for mm in frame.spacing)
        and all(abs(mm) < 1e5 for mm in frame.position)
    )


def are_parallel(first: Frame, second: Frame) -> bool:
    pairs = zip(first.orientation or (), second.orientation or (), strict=True)
    return all(abs(a - b) <= 2 * _ROUNDING_COSINE for a, b in pairs)


def can_stack(first: Frame, second: Frame, *, tolerance: float = 2e-3) -> bool:
    """Tell whether two frames share size, orientation and, within a relative tolerance, spacing."""
    pairs = zip(first.spacing or (), second.spacing or (), strict=True)
    return (
        first.layout[:2] == second.layout[:2]
        and all(abs(a - b) <= tolerance * a for a, b in pairs)
        and are_parallel(first, second)
    )


def axes_of(frames: Sequence[Frame]) -> np.ndarray:
    """Return orthonormal rows: along an image row, down a column, and the normal."""
    row, column = np.median(np.array([frame.orientation for frame in frames]), 0).reshape(2, 3)
    return _orthonormal(row, np.cross(row, column))


def _orthonormal(row: np.ndarray, normal: np.ndarray) -> np.ndarray:
    column = np.cross(normal, row)
    axes = np.array([np.cross(column, normal), column, normal])
    return axes / np.linalg.norm(axes, axis=1, keepdims=True)


def slice_locations(frames: Sequence[Frame], normal: np.ndarray) -> np.ndarray:
    return np.array([frame.position for frame in frames]) @ normal


def plane_of(normal: np.ndarray) -> str:
    """Name the plane. A gantry tilts by up to 30°, so all within 35° of a plane belong to it."""
    share = np.abs(normal) / np.linalg.norm(normal)
    return ("sagittal", "coronal", "axial")[share.argmax()] if share.max() > 0.819 else "oblique"


def is_even(depths: np.ndarray) -> bool:
    """Tell whether sorted depths are evenly spaced, up to rounding."""
    line = np.linspace(depths[0], depths[-1], len(depths))
    step = (depths[-1] - depths[0]) / max(1, len(depths) - 1)
    return bool(np.abs(depths - line).max() <= min(step / 4, max(_ROUNDING_MM, step / 40)))


def find_gap(frames: Sequence[Frame], depths: np.ndarray) -> str | None:
    """Describe the first step that is too long to fill, judged by the steps on either side."""
    steps = np.diff(depths)
    for at in np.flatnonzero(steps > _GAP_MM + SAME_POSITION_MM).tolist():
        sides = [sorted(steps[max(0, at - 3) : at]), sorted(steps[at + 1 : at + 4])]
        usual = [side[(len(side) - 1) // 2] for side in sides if side]
        if steps[at] > _GAP_STEPS * max(usual or [frames[0].thickness or 0]) + _ROUNDING_MM:
            return (
                f"it has a gap of {steps[at]:.1f} mm between positions {depths[at]:.1f} and "
                f"{depths[at + 1]:.1f} mm (after {frames[at].source.name})"
            )
    return None


def find_misplaced(frames: Sequence[Frame]) -> str | None:
    """Describe the first slice that lies far to one side of the line that the others follow."""
    if len(frames) < 3:
        return None
    local = np.array([frame.position for frame in frames]) @ axes_of(frames).T
    moves = np.diff(local, axis=0)
    lean = np.median(moves[:, :2] / moves[:, 2:], axis=0)
    sideways = local[:, :2] - lean * local[:, 2:]
    distances = np.linalg.norm(sideways - np.median(sideways, axis=0), axis=1)
    far = np.flatnonzero(distances > max(1.0, *frames[0].spacing or ()))
    if len(far) != 1:  # A field of view that moves takes a run of slices with it.
        return None
    return f"{frames[far[0]].source} lies {distances[far[0]]:.1f} mm to one side of the others"


def plan_grid(frames: Sequence[Frame]) -> Grid:
    """Find the grid of frames that are sorted along their normal and lie at distinct depths."""
    axes = axes_of(frames)
    positions = np.array([frame.position for frame in frames])
    offsets = positions - positions[0]
    drift = np.linalg.norm(axes[:2] @ offsets[-1])
    if _ROUNDING_MM < drift <= _ROUNDING_COSINE * (axes[2] @ offsets[-1]):
        axes = _orthonormal(axes[0], offsets[-1])  # The positions are the more precise.
    local = offsets @ axes.T
    pixels_xy = np.array([frame.spacing for frame in frames])[:, ::-1]
    pixel_xy = np.median(pixels_xy, 0)
    scales = np.where(np.abs(pixels_xy / pixel_xy - 1) > 5e-3, pixels_xy / pixel_xy, 1)
    notes = []

    if (scales != 1).any():
        notes.append("The field of view changes along the stack")
    elif np.ptp(local[:, :2], axis=0).max() <= max(_ROUNDING_MM, pixel_xy.min() / 4):
        local[:, :2] = 0
    else:
        tilt = np.degrees(np.arctan2(drift, local[-1, 2]))
        fault = f"tilted by {tilt:.1f}°" if tilt >= 0.1 else "shifted sideways between slices"
        notes.append(f"The stack is {fault}")

    steps = np.diff(local[:, 2])
    has_hole = False
    if is_even(local[:, 2]):
        step = float(steps.mean()) if len(steps) else frames[0].thickness or 0.0
        local[:, 2] = np.arange(len(frames)) * step
    else:
        step = _finest_step(steps)
        around = np.maximum(np.append(steps[1:], 0), np.append(0, steps[:-1]))
        holes = np.flatnonzero(steps > 1.5 * around)
        has_hole = bool(len(holes))
        note = f"The step between slices varies from {steps.min():.3g} to {steps.max():.3g} mm"
        if has_hole:
            depth = positions[holes[0]] @ axes[2]
            note += f" (a slice may be missing after position {depth:.1f} mm)"
        notes.append(note)

    spacing = np.append(pixel_xy, step)
    places = local / spacing
    corner = np.floor(places.min(axis=0) + 1e-3)
    places -= corner
    rows, columns = frames[0].layout[:2]
    beyond = places[:, :2] + (scales - 1) * [columns - 1, rows - 1]
    extra_x, extra_y = np.ceil(beyond.max(axis=0) - 1e-3).astype(int).tolist()
    affine = np.eye(4)
    affine[:3, :3] = axes.T * spacing
    affine[:3, 3] = positions[0] + affine[:3, :3] @ corner
    return Grid(
        shape_zyx=(round(places[-1, 2]) + 1, rows + extra_y, columns + extra_x),
        affine=LPS_TO_RAS @ affine + 0.0,
        step_mm=step,
        places_xyz=places,
        scales_xy=scales,
        notes=tuple(f"{note}; it was resampled from each slice's position." for note in notes),
        has_hole=has_hole,
    )


def _finest_step(steps: np.ndarray) -> float:
    """Return the smallest step that occurs twice running, or else the lower median."""
    tolerance = np.minimum(_ROUNDING_MM, steps[1:] / 4)
    repeated = steps[1:][np.abs(np.diff(steps)) <= tolerance]
    step = repeated.min() if len(repeated) else np.sort(steps)[(len(steps) - 1) // 2]
    return float(steps[np.abs(steps - step) <= min(_ROUNDING_MM, step / 4)].mean())


def resample(stack: np.ndarray, grid: Grid) -> np.ndarray:
    """Interpolate slices [z, y, x] linearly onto the grid. What no slice covers is air."""
    import cv2

    def placed(index: int) -> np.ndarray:
        return cv2.warpAffine(
            stack[index].astype(np.float32),
            np.c_[np.diag(grid.scales_xy[index]), grid.places_xyz[index, :2]],
            grid.shape_zyx[:0:-1],
            borderValue=(AIR_HU,),
        )

    result = np.empty(grid.shape_zyx, stack.dtype)
    between = np.interp(np.arange(len(result)), grid.places_xyz[:, 2], np.arange(len(stack)))
    for z, index in enumerate(between.round(3)):
        below, weight = int(index), float(index % 1)
        plane = placed(below)
        if weight:
            plane += weight * (placed(below + 1) - plane)
        result[z] = np.maximum(np.rint(plane) if stack.dtype.kind == "i" else plane, AIR_HU)
    return result
