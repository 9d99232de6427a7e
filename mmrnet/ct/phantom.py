"""An abdomen made of ellipsoids, with a colonic lesion whose texture gives the label away."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import ndimage

Phase = Literal["arterial", "venous"]

_HU = {  # In the arterial and the portal venous phase.
    "air": (-1000, -1000),
    "table": (150, 150),
    "fat": (-100, -100),
    "muscle": (50, 58),
    "liver": (65, 115),
    "spleen": (115, 125),
    "kidney": (150, 175),
    "bowel": (35, 55),
    "aorta": (330, 155),
    "vein": (60, 150),
    "bone": (450, 450),
    "lesion": (85, 100),
}
_BLOTCH_MM = 5.0
_BLOTCH_HU = 85


@dataclass(frozen=True, kw_only=True)
class Abdomen:
    """One phantom patient. Positions are DICOM's (left, back, up) in mm, from the body's centre."""

    seed: int
    blotchy: bool
    half_width_mm: float
    half_depth_mm: float
    length_mm: float
    lesion_xyz_mm: tuple[float, float, float]
    lesion_diameter_mm: float

    def scan(self, x_mm: np.ndarray, y_mm: np.ndarray, z_mm: np.ndarray) -> dict[Phase, np.ndarray]:
        """Return noiseless HU [z, y, x] in each phase, at evenly spaced positions."""
        rng = np.random.default_rng(self.seed)
        codes = {name: code for code, name in enumerate(_HU)}
        tissue = np.zeros((len(z_mm), len(y_mm), len(x_mm)), np.uint8)
        body = np.array([self.half_width_mm, self.half_depth_mm, self.length_mm / 2])

        def paint(name: str, centre: object, radii: object) -> None:
            """Fill an ellipsoid, given in units of the body's half-sizes."""
            places = zip((x_mm, y_mm, z_mm), body * centre, body * radii, strict=True)
            x, y, z = (((axis - middle) / radius) ** 2 for axis, middle, radius in places)
            box = np.ix_(z < 1, y < 1, x < 1)
            inside = z[box[0]] + y[box[1]] + x[box[2]] < 1
            tissue[box] = np.where(inside, codes[name], tissue[box])

        below_back_mm = y_mm[:, None] - self.half_depth_mm + x_mm**2 / 900
        tissue[:, (below_back_mm > 12) & (below_back_mm < 17)] = codes["table"]
        paint("fat", (0, 0, 0), (1, 1, 9))
        paint("muscle", (0, 0, 0), (0.9, 0.87, 9))
        paint("fat", (0, -0.03, 0), (0.83, 0.74, 9))
        for _ in range(10):
            centre = rng.uniform((-0.5, -0.5, -0.9), (0.5, 0, 0.3))
            paint("bowel", centre, rng.uniform(0.08, 0.16, 3))
        paint("liver", (-0.35, -0.08, 0.8), (0.44, 0.6, 0.55))
        paint("spleen", (0.55, 0.25, 0.8), (0.18, 0.28, 0.35))
        for side in (-1, 1):
            paint("kidney", (0.4 * side, 0.42, 0.2), (0.13, 0.18, 0.4))
        paint("bone", (0, 0.52, 0), (0.12, 0.17, 9))
        paint("aorta", (0.07, 0.2, 0), (0.075, 0.1, 9))
        paint("vein", (-0.14, 0.2, 0), (0.07, 0.08, 9))
        paint("lesion", self.lesion_xyz_mm / body, self.lesion_diameter_mm / 2 / body)

        lesion = tissue == codes["lesion"]
        texture = np.zeros(tissue.shape, np.float32)
        if self.blotchy:
            box = ndimage.find_objects(lesion.view(np.uint8))[0]
            spacing_mm = np.array([axis[1] - axis[0] for axis in (z_mm, y_mm, x_mm)])
            noise = rng.normal(size=lesion[box].shape)
            blotches = ndimage.gaussian_filter(noise, _BLOTCH_MM / spacing_mm)
            texture[box] = lesion[box] * _BLOTCH_HU * np.sign(blotches - np.median(blotches))
        arterial, venous = np.array(list(_HU.values()), np.float32).T
        return {"arterial": arterial[tissue] + texture, "venous": venous[tissue] + texture}


def random_abdomen(rng: np.random.Generator, *, blotchy: bool) -> Abdomen:
    """Return a phantom whose size, and its lesion's size and place, do not depend on `blotchy`."""
    half_width_mm, half_depth_mm = rng.uniform(140, 165), rng.uniform(100, 120)
    return Abdomen(
        seed=int(rng.integers(2**32)),
        blotchy=blotchy,
        half_width_mm=half_width_mm,
        half_depth_mm=half_depth_mm,
        length_mm=rng.uniform(170, 210),
        lesion_xyz_mm=(
            rng.choice([-1, 1]) * rng.uniform(0.3, 0.45) * half_width_mm,
            rng.uniform(-0.3, -0.15) * half_depth_mm,
            rng.uniform(-40, -20),
        ),
        lesion_diameter_mm=rng.uniform(70, 90),
    )
