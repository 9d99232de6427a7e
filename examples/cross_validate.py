"""Test every patient of a small cohort once: python examples/cross_validate.py COHORT OUT RECIPE"""

import sys

import mmrnet

cohort, out, recipe = sys.argv[1:]
run = mmrnet.train(cohort, out, recipe=recipe, settings={"split.outer_folds": 3})
print(*run.metrics["warnings"], *run.metrics["summary"], sep="\n")
print("The report is", run.folder / "report.html")
