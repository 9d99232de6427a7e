"""Runs the manual as a reader would. It takes minutes, so it is `make manual` and not a test."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from mmrnet.cli import app
from wsi_bridge.commands import train_tumour

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
TUTORIAL = ROOT / "docs/tutorial/first-model.md"
EXAMPLES = {
    "predict.py": (["run/model", "mmrnet-demo/studies/PH001"], "MMR"),
    "cross_validate.py": (["other.csv", "folds", "ct-demo"], "cross-validation cohort"),
    "report_your_scores.py": (["simulated"], "400 scored patients"),
}


def blocks(page, pattern):
    return re.findall(rf"(?ms)^ *```({pattern})\n(.*?)^ *```", page.read_text("utf-8"))


def run(folder, *line):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        line, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, f"{line}\n{done.stderr}"
    return done.stdout


def run_blocks(page, folder):
    for kind, code in blocks(page, "sh run|python run"):
        run(folder, *(["bash", "-ec"] if kind == "sh run" else [sys.executable, "-c"]), code)


@pytest.fixture(scope="module")
def after_tutorial(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tutorial")
    run_blocks(TUTORIAL, folder)
    return folder


@pytest.mark.parametrize(
    "page",
    [one for one in PAGES if one != TUTORIAL and blocks(one, r"\w+ run")],
    ids=lambda p: p.name,
)
def test_a_pages_code_runs_where_the_tutorial_left_off(page, after_tutorial):
    run_blocks(page, after_tutorial)


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda p: p.name)
def test_an_example_runs(script, after_tutorial):
    arguments, expected = EXAMPLES[script.name]
    assert expected in run(after_tutorial, sys.executable, script, *arguments)


def test_commands_that_need_your_own_data_or_a_pacs_have_real_options():
    app.command("train-tumour")(train_tumour)
    commands, checked = typer.main.get_command(app).commands, 0
    for page in PAGES:
        for _, code in blocks(page, "sh"):
            for line in re.findall(r"(?m)^ *mmrnet (.*)", code.replace("\\\n", " ")):
                name, *words = shlex.split(line, comments=True)
                known = {option for one in commands[name].params for option in one.opts}
                assert set(re.findall(r"--[\w-]+", " ".join(words))) <= known, f"{page}: {line}"
                checked += 1
    assert checked > 10


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^#)]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
