"""Turns predictions into a report: the HTML page, its figures and its workbook.

To add a table, compute its numbers in `mmrnet.stats.summary`, lay them out in `tables.py`, and list
it in `sections.py`. It then appears on the page and in the workbook. A figure goes in `curves.py`
or `diagrams.py`, and a paragraph in `prose.py`. `parts.py` has the tables of a model with a locator
or several kinds of view. `study.py` has those of the patients, their images and the sample size.
`runs.py` is the report on several runs, and `monitoring.py` that of `mmrnet monitor`.
"""

from mmrnet.report.card import write_card
from mmrnet.report.facts import RunFacts
from mmrnet.report.writing import REPORT_FILES, render

__all__ = ["REPORT_FILES", "RunFacts", "render", "write_card"]
