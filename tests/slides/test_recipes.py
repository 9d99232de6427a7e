import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cohorts import command
from sklearn.metrics import roc_auc_score

import mmrnet
from mmrnet.core.networks import Networks
from mmrnet.tables import Fold

ROOT = Path(__file__).resolve().parents[2]


def test_mmrnet_never_imports_wsi_bridge():
    assert [file for file in ROOT.glob("mmrnet/**/*.py") if "wsi_bridge" in file.read_text()] == []
    code = (
        "import pkgutil, sys, mmrnet;"
        "[__import__(one.name) for one in pkgutil.walk_packages(mmrnet.__path__, 'mmrnet.')];"
        "mmrnet.load_recipe(); print('wsi_bridge' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
