"""Read NIfTI, NRRD and MHA files, and check their geometry and values."""
