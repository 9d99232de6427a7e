"""NIfTI, NRRD and MHA files."""
