import runpy
from pathlib import Path

import pytest
import typer

from mmrnet.cli import app

PIPELINES = Path(__file__).parents[2] / "pipelines"
GROUP = typer.main.get_command(app)
SITE = """
model: models/current
spool: /var/lib/node
out: results
root: ../exports
ae-title: 007
quiet_time: 5
retry: true
allow: PACS@10.0.0.5
eligible:
  - accessions=eligible.txt
  - description=colon/rectum
days: 7
"""


def options_of(name, *line):
    return GROUP.commands[name].make_context(name, [*map(str, line)], typer.Context(GROUP)).params


SCRIPT = runpy.run_path(str(PIPELINES / "pacs_batch.py"))


def script_command():
    script = typer.Typer(add_completion=False)
    script.command()(SCRIPT["main"])
    return typer.main.get_command(script)


def script_context(*line):
    return script_command().make_context("pacs_batch", [*map(str, line)], obj=GROUP)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "site.yaml").write_text(SITE.replace("/var/lib", str(tmp_path / "lib")))
    return tmp_path / "site.yaml"


def test_one_file_serves_all_three_with_paths_beside_it(file, tmp_path, monkeypatch):
    monkeypatch.setenv("MMRNET_MODEL", "left-over")
    node, batch = (options_of(name, "--config", file) for name in ("serve", "batch"))
    script = script_context("--config", file).params
    for found in (node, batch, script):
        assert Path(found["model"]) == tmp_path / "models/current"
        rules = [f"accessions={tmp_path}/eligible.txt", "description=colon/rectum"]
        assert (list(found["eligible"]), found["retry"]) == (rules, True)
    assert Path(node["spool"]) == tmp_path / "lib/node"
    assert (node["ae_title"], node["quiet_time"], *node["allow"]) == ("007", 5, "PACS@10.0.0.5")
    assert Path(batch["root"]) == Path(script["root"]) == tmp_path / "../exports"
    assert Path(batch["out"]) == Path(script["out"]) == tmp_path / "results"
    assert script["days"] == 7


def test_the_command_line_replaces_the_files_values_and_lists(file):
    line = ("--eligible", "code=1", "--config", file, "--model=other")
    script = script_context(*line, "--pull-from", "PACS@127.0.0.1:1", "--accessions", "list")
    for found in (options_of("serve", *line), options_of("batch", "here", *line), script.params):
        assert (Path(found["model"]), list(found["eligible"])) == (Path("other"), ["code=1"])
    assert SCRIPT["one_of"](script, "root", "pull_from") == "pull_from"
    assert SCRIPT["one_of"](script, "days", "accessions") == "accessions"


def test_a_switch_that_is_on_by_default_can_be_turned_off_and_on_again(tmp_path):
    (tmp_path / "site.yaml").write_text("ask-archive: no\nspool: spool")
    for extra, wanted in (([], False), (["--ask-archive"], True)):
        line = ["--config", str(tmp_path / "site.yaml"), *extra]
        assert script_context(*line, "--out", tmp_path).params["ask_archive"] is wanted
        assert options_of("serve", *line)["ask_archive"] is wanted


def test_every_option_of_the_pull_may_stand_in_the_nodes_file(tmp_path):
    names = {one.opts[0][2:] for one in script_command().params}
    node = {one.opts[0][2:] for one in typer.main.get_command(app).commands["serve"].params}
    (tmp_path / "all.yaml").write_text("\n".join(f"{n}: x" for n in names - node))
    assert options_of("serve", "--spool", tmp_path, "--config", tmp_path / "all.yaml")["port"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("out: a\nsendto: b", r"line 2: 'sendto' is not an option. Did you mean 'send-to'"),
        ("eligible: all\neligible: code=1", "line 2: 'eligible' is given twice"),
        ("send-to:", "needs a value"),
        ("model: {a: b}", "needs a value"),
        ("model: [a, b]", "takes one value"),
        ("retry: perhaps", "valid boolean"),
        ("config: other.yaml", "is not an option"),
        ("port = 104", "gives no options"),
        ("out: a\n\tmodel: b", "line 2, is not YAML"),
        (None, "cannot be read"),
    ],
)
def test_a_faulty_file_is_refused_with_the_place(tmp_path, text, message):
    file = tmp_path / "site.yaml"
    if text:
        file.write_text(text)
    with pytest.raises(typer.BadParameter, match=message):
        options_of("batch", "root", "--out", tmp_path, "--config", file)
    with pytest.raises(typer.BadParameter, match=message):
        script_context("--out", tmp_path, "--config", file)


def test_the_example_file_is_accepted(tmp_path):
    example = PIPELINES / "systemd/mmrnet.yaml"
    assert options_of("serve", "--config", example, "--spool", tmp_path)["host"] == "192.0.2.20"
    script = script_context("--config", example, "--out", tmp_path)
    assert script.params["pull_from"] == "PACS@192.0.2.10:104"
