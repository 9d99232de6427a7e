"""Read DICOM files: group them into studies and series, and decode their pixels to HU.

This package reports what the files hold. Which series to use is decided in `selection`.
"""
