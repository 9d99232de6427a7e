"""The command that reports on a table of predictions, and how any run is summed up."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import mmrnet
from mmrnet.cli.options import Out, Overwrite, Positive, Subgroups
from mmrnet.cli.terminal import printable

if TYPE_CHECKING:
    from mmrnet.workflows.run_folder import Run

__all__ = ["report", "show_run"]


def report(
    table: Annotated[Path, typer.Argument(help="A table with a label and a score a patient.")],
    out: Out,
    label: Annotated[str | None, typer.Option(help="The column of true labels.")] = None,
    score: Annotated[
        list[str] | None, typer.Option(help="A column of scores; repeat it to compare several.")
    ] = None,
    patient_id: Annotated[str | None, typer.Option("--id", help="The column of ids.")] = None,
    positive: Positive = None,
    subgroup: Subgroups = None,
    threshold: Annotated[float | None, typer.Option(help="Positive from this score up.")] = None,
    band: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="LOW HIGH", help="Uncertain between these two scores."),
    ] = None,
    sensitivity: Annotated[
        float | None, typer.Option(help="Fit the band to keep this share of positives (0.95).")
    ] = None,
    specificity: Annotated[
        float | None, typer.Option(help="Fit the band to keep this share of negatives (0.9).")
    ] = None,
    by: Annotated[str | None, typer.Option(help="Fit a band for each level of a column.")] = None,
    prevalence: Annotated[
        list[float] | None, typer.Option(help="Give PPV and NPV at this prevalence too.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a full statistical report from anyone's predictions."""
    from mmrnet.stats import Targets

    if not all(0 < one <= 1 for one in (sensitivity, specificity) if one is not None):
        raise typer.BadParameter("give a target as a share, above 0 and up to 1.")
    if not all(0 < one < 1 for one in prevalence or ()):
        raise typer.BadParameter("give a share between 0 and 1.", param_hint="--prevalence")
    if not all(map(math.isfinite, [threshold or 0, *(band or ())])) or (band and band[0] > band[1]):
        raise typer.BadParameter("cut-offs must be finite, and a band's lower one comes first.")
    given = {"sensitivity": sensitivity, "specificity": specificity, "by": by}
    targets = {name: value for name, value in given.items() if value}
    run = mmrnet.write_report(
        table,
        out,
        label=label,
        scores=score or (),
        patient_id=patient_id,
        positive=positive,
        subgroups=subgroup or (),
        threshold=threshold,
        band=band,
        targets=Targets.model_validate(targets) if targets else None,
        prevalences=prevalence or (),
        overwrite=overwrite,
    )
    for note in run.metrics["notes"]:
        typer.echo(printable(note), err=True)
    show_run(run)


def show_run(run: "Run") -> None:
    """Print the report's summary, and where the report is."""
    metrics = run.metrics
    alarms = [f"Audit: {one['message']}" for one in metrics["audit"] if one["flagged"]]
    for line in (*metrics["warnings"], *metrics["summary"], *alarms):
        typer.echo(printable(line))
    typer.echo(f"Report: {run.folder / 'report.html'}")
