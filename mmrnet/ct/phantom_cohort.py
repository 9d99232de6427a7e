"""Phantoms written as a PACS would export them: DICOM studies, and a cohort table."""

import uuid
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
from pydicom import Dataset, FileMetaDataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian

from mmrnet.ct.phantom import Abdomen, random_abdomen
from mmrnet.dicom import Volume, write_nifti
from mmrnet.progress import Progress, silent
from mmrnet.storage import atomic_write
from mmrnet.tables import write_table

PREVALENCE = 0.4
FIELD_MM = 360


@dataclass(frozen=True, kw_only=True)
class Scanner:
    """An invented scanner and its habits. `names` describe its scout and its two phases."""

    model: str
    matrix: int
    noise_hu: float
    names: tuple[str, str, str]
    head_to_feet: bool


SCANNERS = (
    Scanner(
        model="A16",
        matrix=96,
        noise_hu=10,
        names=("Scout", "Arterial", "Portal venous"),
        head_to_feet=True,
    ),
    Scanner(
        model="B64",
        matrix=128,
        noise_hu=14,
        names=("Topogramm", "Abdomen art.", "Abdomen venös"),
        head_to_feet=False,
    ),
    Scanner(model="C320", matrix=112, noise_hu=12, names=("", "", ""), head_to_feet=True),
)


def write_phantom_cohort(
    folder: Path, *, patients: int, seed: int = 0, progress: Progress = silent
) -> Path:
    """Write `folder/studies/`, `folder/masks/` and `folder/cohort.csv`, and return the last.

    A blotchy lesion is labelled dMMR and an even one pMMR. Nothing else depends on the label.
    Studies that are already there are kept.
    """
    labels = np.random.default_rng(seed).permutation(patients) < PREVALENCE * patients
    rows = []
    for index, positive in enumerate(labels):
        rng = np.random.default_rng([seed, index])
        abdomen = random_abdomen(rng, blotchy=positive)
        scanner = SCANNERS[rng.integers(len(SCANNERS))]
        row = {
            "patient_id": f"PH{index + 1:03}",
            "path": f"studies/PH{index + 1:03}",
            "mask": f"masks/PH{index + 1:03}.nii.gz",
            "label": "dMMR" if positive else "pMMR",
            "date": date(2018, 1, 1) + timedelta(int(rng.integers(1500))),
            "site": rng.choice(["North", "South"], p=[0.7, 0.3]),
            "scanner": scanner.model,
            "thickness": rng.choice([3.0, 5.0], p=[0.3, 0.7]),
            "sex": rng.choice(["F", "M"]),
            "age": int(rng.integers(35, 86)),
            "T": rng.choice(["T1-2", "T3", "T4"], p=[0.2, 0.5, 0.3]),
            "N": rng.choice(["N0", "N1", "N2"], p=[0.5, 0.3, 0.2]),
            "diameter": round(abdomen.lesion_diameter_mm),
            "location": "left" if abdomen.lesion_xyz_mm[0] > 0 else "right",
        }
        if not (folder / row["path"]).exists():
            _write_mask(abdomen, folder / row["mask"])
            with atomic_write(folder / row["path"]) as draft:
                write_phantom_study(draft, abdomen, scanner, row, rng)
        rows.append(row)
        progress("Writing phantom studies", len(rows), patients)
    write_table(pd.DataFrame(rows), folder / "cohort.csv")
    return folder / "cohort.csv"


def _write_mask(abdomen: Abdomen, target: Path) -> None:
    """Write the lesion's ball, on a small grid of its own."""
    step_mm, radius_mm = 2.0, abdomen.lesion_diameter_mm / 2
    steps_mm = np.arange(-radius_mm, radius_mm + step_mm, step_mm)
    ball = np.linalg.norm(np.meshgrid(*[steps_mm] * 3), axis=0) < radius_mm
    to_lps = np.diag([step_mm] * 3 + [1])
    to_lps[:3, 3] = np.subtract(abdomen.lesion_xyz_mm, radius_mm)
    to_ras = np.diag([-1, -1, 1, 1]) @ to_lps
    write_nifti(Volume(hu=ball.view(np.uint8), affine=to_ras, phantom=True), target)


def write_phantom_study(
    folder: Path, abdomen: Abdomen, scanner: Scanner, facts: dict, rng: np.random.Generator
) -> None:
    """Write a scout and two phases. `facts` has `patient_id`, `date`, `sex`, `age`, `thickness`."""

    def uid() -> str:
        return f"2.25.{uuid.UUID(bytes=rng.bytes(16), version=4).int}"

    pixel_mm, step_mm = round(FIELD_MM / scanner.matrix, 4), float(facts["thickness"])
    across_mm = (np.arange(scanner.matrix) - (scanner.matrix - 1) / 2) * pixel_mm
    corner_mm = round(across_mm[0], 4)
    z_mm = np.arange(-round(abdomen.length_mm / 2), abdomen.length_mm / 2, step_mm)
    phases = abdomen.scan(across_mm, across_mm, z_mm)

    image = Dataset()
    image.file_meta = FileMetaDataset()
    image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    tags: dict = {
        "SpecificCharacterSet": "ISO_IR 192",
        "SOPClassUID": CTImageStorage,
        "Modality": "CT",
        "QualityControlSubject": "YES",
        "PatientName": f"Phantom^{facts['patient_id']}",
        "PatientID": facts["patient_id"],
        "PatientBirthDate": "",
        "PatientSex": str(facts["sex"]),
        "PatientAge": f"{facts['age']:03}Y",
        "PatientPosition": "HFS",
        "AccessionNumber": f"A{facts['patient_id']}",
        "ReferringPhysicianName": "",
        "StudyID": "1",
        "StudyInstanceUID": uid(),
        "StudyDate": facts["date"].strftime("%Y%m%d"),
        "StudyTime": "100000",
        "StudyDescription": "CT abdomen with contrast",
        "BodyPartExamined": "ABDOMEN",
        "FrameOfReferenceUID": uid(),
        "PositionReferenceIndicator": "",
        "Manufacturer": "Phantom",
        "ManufacturerModelName": scanner.model,
        "KVP": 120,
        "ConvolutionKernel": "STANDARD",
        "SliceThickness": step_mm,
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 16,
        "BitsStored": 12,
        "HighBit": 11,
        "PixelRepresentation": 0,
        "RescaleIntercept": -1024,
        "RescaleSlope": 1,
    }
    image.update(tags)

    def write_series(number: int, time: str, hu: np.ndarray, heights_mm: np.ndarray) -> None:
        (folder / f"SE{number}").mkdir(parents=True)
        image.SeriesInstanceUID, image.SeriesDescription = uid(), scanner.names[number - 1]
        image.SeriesNumber = image.AcquisitionNumber = number
        image.SeriesTime = image.AcquisitionTime = time
        image.Rows, image.Columns = hu.shape[1:]
        noisy = hu + scanner.noise_hu * rng.standard_normal(hu.shape, np.float32)
        stored = np.clip(np.rint(noisy) + 1024, 0, 4095).astype("<u2")
        for instance, (plane, height_mm) in enumerate(zip(stored, heights_mm, strict=True), 1):
            image.SOPInstanceUID, image.InstanceNumber = uid(), instance
            image.ImagePositionPatient = [corner_mm, corner_mm, float(height_mm)]
            image.PixelData = plane.tobytes()
            image.save_as(folder / f"SE{number}" / f"IM{instance:04}", enforce_file_format=True)

    image.ImageType = ["ORIGINAL", "PRIMARY", "LOCALIZER"]
    image.ImageOrientationPatient, image.PixelSpacing = [1, 0, 0, 0, 0, -1], [step_mm, pixel_mm]
    write_series(1, "100000", phases["venous"].mean(axis=1)[None, ::-1], z_mm[-1:])

    image.ImageType = ["ORIGINAL", "PRIMARY", "AXIAL"]
    image.ImageOrientationPatient, image.PixelSpacing = [1, 0, 0, 0, 1, 0], [pixel_mm, pixel_mm]
    image.ContrastBolusAgent, image.ContrastBolusStartTime = "Iodine", "100200"
    order = slice(None, None, -1 if scanner.head_to_feet else 1)
    write_series(2, "100230", phases["arterial"][order], z_mm[order])
    write_series(3, "100310", phases["venous"][order], z_mm[order])
