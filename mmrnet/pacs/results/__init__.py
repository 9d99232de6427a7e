"""Results as DICOM objects, and their delivery to the archive."""
