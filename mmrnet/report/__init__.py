"""The figures, the workbook and the page, from a table of predictions. Nothing here loads torch."""

from mmrnet.report.facts import RunFacts
from mmrnet.report.writing import REPORT_FILES, render

__all__ = ["REPORT_FILES", "RunFacts", "render"]
