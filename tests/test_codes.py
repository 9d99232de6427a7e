import re
from pathlib import Path

import pytest

from mmrnet.codes import Caution, Reason

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "codes.md"


@pytest.mark.parametrize(
    ("heading", "codes"), [("Why a result has no call", Reason), ("Warnings", Caution)]
)
def test_the_manual_lists_each_code_once(heading, codes):
    section = PAGE.read_text("utf-8").split(f"\n## {heading}\n")[1].split("\n## ")[0]
    assert sorted(re.findall(r"^\| `(.+?)` \|", section, re.MULTILINE)) == sorted(codes)
