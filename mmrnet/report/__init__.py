"""Turns predictions into a report: the HTML page, its figures and its workbook.

To add a table, compute its numbers in `mmrnet.stats.summary`, lay them out in `tables.py`, and list
it in `sections.py`. It then appears on the page and in the workbook. A figure goes in `curves.py`
or `diagrams.py`, and a paragraph in `prose.py`. `parts.py` has the tables of a model with a locator
or several kinds of view. `monitoring.py` is the report of `mmrnet monitor`.
"""

from mmrnet.report.facts import RunFacts
from mmrnet.report.writing import REPORT_FILES, render

__all__ = ["REPORT_FILES", "RunFacts", "render"]
