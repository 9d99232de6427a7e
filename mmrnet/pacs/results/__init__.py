"""Writes results as DICOM objects, and delivers them to the PACS."""
