"""Radiomic features as the Image Biomarker Standardisation Initiative (IBSI) defines them."""

from mmrnet.ct.radiomics.extraction import radiomics
from mmrnet.ct.radiomics.names import IBSI_CODES

__all__ = ["IBSI_CODES", "radiomics"]
