import json
import math
import subprocess
import sys

import pandas as pd

from mmrnet.stats import summarise


def test_each_row_is_called_at_its_own_threshold_and_refusals_are_counted():
    predictions = pd.DataFrame(
        {
            "label": [0, 0, 1, 1, 1],
            "probability": [0.1, 0.4, 0.3, 0.5, math.nan],
            "threshold": [0.3, 0.5, 0.3, 0.5, 0.5],
        }
    )
    cohort = summarise(predictions)["cohorts"]["all"]
    assert (cohort["n"], cohort["refused"], cohort["auc"]["value"]) == (4, 1, 0.75)
    assert cohort["confusion"] == {"tp": 2, "fp": 0, "tn": 2, "fn": 0}
    assert (cohort["threshold"], cohort["thresholds"]) == (None, [0.3, 0.5])


def test_undefined_figures_are_null():
    predictions = pd.DataFrame(
        {
            "label": [0, 0, 1],
            "probability": [0.1, 0.6, math.nan],
            "threshold": 0.5,
            "split": ["internal", "internal", "external"],
        }
    )
    cohorts = json.loads(json.dumps(summarise(predictions), allow_nan=False))["cohorts"]
    undefined = {"value": None, "low": None, "high": None}
    assert cohorts["internal"]["auc"] == cohorts["internal"]["sensitivity"] == undefined
    assert cohorts["internal"]["specificity"]["value"] == cohorts["internal"]["threshold"] == 0.5
    assert (cohorts["external"]["n"], cohorts["external"]["accuracy"]) == (0, undefined)


def test_importing_loads_nothing_heavy():
    code = "import sys, mmrnet.stats, mmrnet.tables; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "sklearn", "scipy", "statsmodels", "openpyxl"} & set(loaded)
