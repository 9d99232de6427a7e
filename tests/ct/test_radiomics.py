"""The digital phantom and its reference values are those of the Image Biomarker Standardisation
Initiative (Zwanenburg et al., Radiology 2020; CC BY 4.0).
"""

import subprocess
import sys

import numpy as np
import pytest

from mmrnet.ct.radiomics import IBSI_CODES, radiomics

# One line for each slice, with 0 outside the mask.
PHANTOM = """
    14411 14611 41641 44641
    14411 11611 01311 44611
    14400 11111 11011 11611
    14400 11111 11111 11611
"""
# Each feature's code, and its value to three significant digits. Textures are 3D and merged.
REFERENCE = """
    RNU0 556  C0JK 388  2PR5 0.698  QCFX 0.843  L0JK 13.1  TDIC 11.4  P9VJ 9.31  7J51 8.54
    Q3CK 0.816  N17B 0.749  R3ER 0.961

    Q4LE 2.15  ECT3 3.05  KE2A 1.08  IPH6 -0.355  Y12H 1  QG58 1  8DWT 4  SALO 3  4FUA 1.55
    1128 1.11  N72L 1.15  AMMC 1  TLU2 1.27  BJ5W 0.512

    GYBY 0.509  60VM 2.15  UR99 3.13  TU9B 2.57  TF7R 1.38  D3YU 3.21  NTRS 1.64  P6QZ 2.11
    8ZQL 0.291  ACUI 5.12  IB1Z 0.688  WF0Z 0.631  E8JP 0.0574  NI2N 0.183  QWB0 5.19  DG8W 7.41
    7NFM 17.4  AE86 147  R8DG -0.0288  JN9H 0.269

    22OV 0.729  W4KF 2.76  V3SW 0.607  G3QZ 9.64  HTZT 0.372  GD3A 8.67  IVPO 2.16  3KUM 15.6
    OVBL 0.43  IC23 0.501  9ZK5 0.68  8CE5 3.48  SXLW 0.598  HJ9O 2.62

    5QRC 0.255  48P8 550  XMSY 0.253  5GN9 15.6  5RAI 0.0256  HW1V 2.76  YH51 503  J17V 1490
    Y1RO 0.28  VB3A 0.2  P30P 0.0676  BYLV 2.64  3NSA 331  GU8N 2.32

    QCDE 0.0296  65HE 0.584  NQ30 6.54  HDEZ 13.5  1X9X 0.763
"""
SPACING = (2.5, 0.8, 0.7)
SETTINGS = {"voxel_mm": 1.5, "range_hu": (-200, 250)}
OFFSETS = (np.moveaxis(np.indices((28, 88, 100)), 0, -1) - [13.5, 43.5, 49.5]) * SPACING
RADIUS = np.linalg.norm(OFFSETS, axis=-1)


def test_the_digital_phantom_gives_every_reference_value():
    hu = np.array([*"".join(PHANTOM.split())], int).reshape(4, 4, 5)
    found = radiomics(hu, hu > 0, (2, 2, 2), voxel_mm=2, range_hu=(1, 33))
    rounded = {IBSI_CODES[n]: float(f"{found[n]:.3g}") for n in found if n.startswith("tumour")}
    words = REFERENCE.split()
    assert rounded == dict(zip(words[::2], map(float, words[1::2]), strict=True))


def test_an_ellipsoid_in_thick_slices_has_its_true_size():
    inside = np.linalg.norm(OFFSETS / [25, 12, 18], axis=-1) < 1
    found = radiomics(np.zeros(inside.shape), inside, SPACING, **SETTINGS)
    assert found["tumour_shape_volume"] == pytest.approx(4 / 3 * np.pi * 25 * 12 * 18, rel=0.02)
    assert found["tumour_shape_maximum_diameter"] == pytest.approx(50, abs=SPACING[0])
    axes = [found[f"tumour_shape_{axis}_axis"] for axis in ("major", "minor", "least")]
    assert axes == pytest.approx(4 * np.array([25, 18, 12]) / np.sqrt(5), rel=0.02)


@pytest.mark.parametrize("rim_mm", [3, 6])
def test_the_rim_and_the_core_lie_at_their_distances(rim_mm):
    """The intensity is ten times the distance from the centre, whose mean in a shell is known."""
    settings = {"voxel_mm": 1, "range_hu": (0, 400), "rim_mm": rim_mm}
    found = radiomics(10 * RADIUS, RADIUS < 21, SPACING, **settings)
    for region, (a, b) in {"tumour": (0, 21), "core": (0, 14), "rim": (21, 21 + rim_mm)}.items():
        expected = 7.5 * (b**4 - a**4) / (b**3 - a**3)
        assert found[f"{region}_intensity_mean"] == pytest.approx(expected, abs=5)


def test_gas_and_an_outline_that_takes_in_fat_leave_the_core_alone():
    hu = np.select([RADIUS < 5, RADIUS < 20], [-1000, 60], -100)
    found = radiomics(hu, RADIUS < 23, SPACING, **SETTINGS)
    assert found["tumour_intensity_percentile_10"] == -100
    assert found["core_intensity_percentile_10"] == found["core_intensity_percentile_90"] == 60
    assert found["core_intensity_mean"] == pytest.approx(60, abs=2)


def test_the_gaussian_filter_keeps_heterogeneity_and_removes_noise():
    noise = np.random.default_rng(0).normal(0, 20, RADIUS.shape)
    waves = 20 * np.sqrt(2) * np.sin(2 * np.pi * np.arange(100) / 16) + 0 * noise
    noisy, wavy = (
        radiomics(hu, RADIUS < 22, (1, 1, 1), voxel_mm=1, range_hu=(-200, 250))
        for hu in (noise, waves)
    )
    # A Gaussian of one voxel leaves these shares of the variance of white noise and of a wave.
    for found, share in (noisy, (4 * np.pi) ** -1.5), (wavy, np.exp(-((2 * np.pi / 16) ** 2))):
        assert found["core_gaussian_intensity_variance"] == pytest.approx(400 * share, rel=0.1)


def test_neither_the_crop_nor_the_order_and_direction_of_the_axes_matters():
    rng = np.random.default_rng(0)
    hu, inside = rng.normal(50, 30, RADIUS.shape), RADIUS + rng.normal(0, 1, RADIUS.shape) < 15
    whole = radiomics(hu, inside, SPACING, **SETTINGS)
    hu, inside = (volume[1:, :2:-1, 7:-4].T for volume in (hu, inside))
    assert radiomics(hu, inside, SPACING[::-1], **SETTINGS) == pytest.approx(whole)


@pytest.mark.filterwarnings("error")
def test_any_region_gives_every_feature_as_a_finite_number():
    rng = np.random.default_rng(0)
    for _ in range(150):
        shape = rng.choice([1, 2, 4, 9], 3)
        inside = rng.random(shape) < rng.choice([0, 0.1, 0.5, 1])
        inside.flat[rng.integers(inside.size)] = True
        hu = rng.normal(rng.choice([-1000, 40, 250]), rng.choice([0, 200]), shape).astype(np.int16)
        found = radiomics(hu, inside, rng.choice([0.3, 0.75, 1.5, 5], 3), **SETTINGS)
        assert list(found) == list(IBSI_CODES)
        assert np.isfinite(list(found.values())).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"inside_zyx": np.zeros((4, 4, 4))}, "not empty"),
        ({"inside_zyx": np.ones((4, 4, 5))}, "of its shape"),
        ({"hu_zyx": np.full((4, 4, 4), np.nan)}, "finite HU"),
        ({"spacing_zyx_mm": (1, np.nan, 1)}, "positive spacings"),
        ({"range_hu": (250, -200)}, "rising range_hu"),
    ],
)
def test_bad_arguments_are_named(change, message):
    good = {"hu_zyx": np.ones((4, 4, 4)), "inside_zyx": np.ones((4, 4, 4)), **SETTINGS}
    with pytest.raises(ValueError, match=message):
        radiomics(**{**good, "spacing_zyx_mm": (1, 1, 1), **change})


def test_it_loads_no_torch():
    code = "import sys, mmrnet.ct.radiomics; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
