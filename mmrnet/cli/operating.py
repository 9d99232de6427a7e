"""The commands that read the folder of a batch or a node."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import mmrnet
from mmrnet.cli.options import IdColumn, Label, Out, Overwrite, Positive, writable
from mmrnet.cli.reports import show_run
from mmrnet.cli.terminal import printable
from mmrnet.pacs import defaults

if TYPE_CHECKING:
    from mmrnet.pacs.operations.status import Status


_PROBLEMS_SHOWN = 20
_FOLDER = "The --out folder of a batch, or the --spool folder of a node."

Folder = Annotated[Path, Argument(help=_FOLDER)]


def status(
    folder: Annotated[Path | None, Argument(help=_FOLDER)] = None,
    named: Annotated[Path | None, Option("--spool", "--out", help="The same as FOLDER.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with every problem.")] = False,
    check: Annotated[
        bool, Option("--check", help="Exit with status 1 if something needs attention.")
    ] = False,
    max_wait_hours: Annotated[
        float, Option(min=0, metavar="HOURS", help="Fail the check if a study waits longer.")
    ] = defaults.MAX_WAIT_HOURS,
    min_free_gb: Annotated[
        float | None,
        Option(
            min=0,
            metavar="GIB",
            help="Fail the check if less disk space is free.",
            show_default=f"{defaults.MIN_FREE_GB:g}, or a fifth of a small disk",
        ),
    ] = None,
    prometheus: Annotated[
        Path | None,
        Option(callback=writable, metavar="FILE", help="Write the figures for Prometheus."),
    ] = None,
) -> None:
    """Count the studies of a batch or a node, and list those that have a problem."""
    if not (folder := folder or named):
        raise typer.BadParameter("give a batch's --out or a node's --spool.")
    health = mmrnet.check(folder, max_wait_hours=max_wait_hours, min_free_gb=min_free_gb)
    found = health.status
    if prometheus:
        health.write_prometheus(prometheus)
    if as_json:
        figures = {name: value for name, value in vars(health).items() if name != "status"}
        typer.echo(json.dumps(asdict(found) | (figures if check else {}), default=str))
    elif check:  # An alert goes to mail and pagers, so it holds no accession number.
        typer.echo(" ".join(health.alarms.values()) or "All is well.")
        typer.echo(counts_line(found))
    else:
        typer.echo(counts_line(found))
        show_declined(found)
        for one in found.problems[:_PROBLEMS_SHOWN]:
            typer.echo(printable(f"  {one.key} {one.accession or '-'} {one.state}: {one.reason}"))
        if len(found.problems) > _PROBLEMS_SHOWN:
            typer.echo(f"  And {len(found.problems) - _PROBLEMS_SHOWN} more: see --json.")
    if check and health.alarms:
        raise typer.Exit(1)


def monitor(
    folder: Folder,
    out: Out,
    labels: Annotated[
        Path | None, Option(metavar="TABLE", help="Measure accuracy against these labels.")
    ] = None,
    id_column: IdColumn = None,
    label: Label = None,
    positive: Positive = None,
    overwrite: Overwrite = False,
) -> None:
    """Report a model's use and drift by month, and its accuracy against later pathology."""
    if not labels and (id_column or label or positive):
        raise typer.BadParameter("--id, --label and --positive describe the table of --labels.")
    run = mmrnet.monitor(
        folder,
        out,
        labels=labels,
        id_column=id_column,
        label_column=label or (),
        positive=positive,
        overwrite=overwrite,
    )
    accuracies = filter(None, (model["accuracy"] for model in run.metrics["models"].values()))
    for note in dict.fromkeys(note for one in accuracies for note in one["notes"]):
        typer.echo(printable(note), err=True)
    show_run(run)


def backup(folder: Folder, out: Out) -> None:
    """Back up the record of results, and those not yet delivered. The node may be running."""
    typer.echo(printable(f"Backup: {mmrnet.backup(folder, out)}"))


def counts_line(found: "Status") -> str:
    """Return the counts of studies. Held and retracted ones are named only if there are any."""
    names = ["waiting", "done", "refused", "set_aside", "delivered", "undelivered"]
    names += [name for name in ("held", "retracted") if getattr(found, name)]
    return ", ".join(f"{getattr(found, name)} {name.replace('_', ' ')}" for name in names)


def show_declined(found: "Status") -> None:
    """Say how many of the studies that are done have no call."""
    if found.out_of_domain:
        typer.echo(f"Of those done, {found.out_of_domain} are out of domain and have no call.")
