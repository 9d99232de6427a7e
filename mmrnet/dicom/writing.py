"""Write a volume as NIfTI."""

from pathlib import Path

import numpy as np

from mmrnet.dicom.reading.pixels import MAX_THREADS
from mmrnet.dicom.volume import Volume
from mmrnet.dicom.volume_files.scans import PHANTOM_MARK, is_nifti
from mmrnet.hardware import cpu_count
from mmrnet.storage import atomic_write


def write_nifti(volume: Volume, path: Path | str) -> None:
    """Write `.nii` or `.nii.gz`, whole or not at all.

    The header's description carries the slice thickness and the mark of a phantom, and nothing
    about the patient.
    """
    import nibabel
    from isal import igzip_threaded

    path = Path(path)
    if not is_nifti(path):
        raise ValueError(f"the name of a NIfTI file ends in .nii or .nii.gz, got {path.name!r}")
    header = nibabel.Nifti1Header()
    header.set_data_shape(volume.hu.shape)
    header.set_data_dtype(volume.hu.dtype)
    header.set_sform(volume.affine, code="scanner")
    header.set_qform(volume.affine, code="scanner")
    header.set_xyzt_units("mm")
    header.set_slope_inter(1, 0)
    thickness = volume.facts.get("thickness")
    marks = [PHANTOM_MARK] * volume.phantom + ([f"thickness={thickness:g}mm"] if thickness else [])
    header["descrip"] = " ".join(marks)
    with atomic_write(path) as draft, draft.open("wb") as file:
        stream = file
        if path.suffix.lower() == ".gz":
            threads = min(MAX_THREADS, cpu_count())
            stream = igzip_threaded.open(file, "wb", compresslevel=1, threads=threads)
        with stream:
            header["vox_offset"] = header.single_vox_offset
            stream.write(header.binaryblock + bytes(4))  # No extensions follow.
            for plane in volume.hu.T:
                stream.write(np.ascontiguousarray(plane).tobytes())
