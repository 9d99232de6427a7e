"""From bags of images to a call. Nothing here knows of DICOM, CT or slides."""
