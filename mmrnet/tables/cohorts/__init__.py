"""Cohorts: patients, labels, matching, inclusion criteria and splits."""
