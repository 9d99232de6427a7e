"""Compare two simulated models in a full report: python examples/report_your_scores.py OUT"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import mmrnet

out = Path(sys.argv[1])
out.mkdir(exist_ok=True)
rng = np.random.default_rng(0)
labels = (rng.random(400) < 0.2).astype(int)
scores = {
    name: expit(gap * (labels - 0.5) + rng.normal(size=len(labels)))
    for name, gap in {"new": 1.5, "old": 0.8}.items()
}
pd.DataFrame({"label": labels, **scores}).to_csv(out / "scores.csv", index=False)

run = mmrnet.write_report(out / "scores.csv", out, scores=list(scores))
print(*run.metrics["summary"], sep="\n")
