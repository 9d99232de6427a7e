"""Predict a tumour's molecular status from routine CT. For research use."""
