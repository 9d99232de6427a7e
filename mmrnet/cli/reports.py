"""The command that reports on a table of predictions, and how any run is summed up."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import mmrnet
from mmrnet.cli.options import Out, Overwrite, Positive, Subgroups
from mmrnet.cli.terminal import printable

if TYPE_CHECKING:
    from mmrnet.workflows.run_folder import Run


def report(
    table: Annotated[Path, Argument(help="A table with a label and a score for each patient.")],
    out: Out,
    label: Annotated[str | None, Option(help="The column of true labels.")] = None,
    score: Annotated[
        list[str] | None, Option(help="A column of scores. Repeat it to compare several.")
    ] = None,
    patient_id: Annotated[str | None, Option("--id", help="The column of patient ids.")] = None,
    positive: Positive = None,
    subgroup: Subgroups = None,
    threshold: Annotated[
        float | None, Option(help="Call scores from this one up positive.")
    ] = None,
    band: Annotated[
        tuple[float, float] | None,
        Option(metavar="LOW HIGH", help="Call scores between these two uncertain."),
    ] = None,
    sensitivity: Annotated[
        float | None, Option(help="Fit the uncertain band for this sensitivity (default 0.95).")
    ] = None,
    specificity: Annotated[
        float | None, Option(help="Fit the uncertain band for this specificity (default 0.9).")
    ] = None,
    by: Annotated[str | None, Option(help="Fit a band for each value of this column.")] = None,
    prevalence: Annotated[
        list[float] | None, Option(help="Give PPV and NPV at this prevalence. May be repeated.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a statistical report on a table of predictions, from mmrnet or any other model."""
    from mmrnet.stats import Targets

    if not all(0 < one <= 1 for one in (sensitivity, specificity) if one is not None):
        raise typer.BadParameter("sensitivity and specificity must be above 0 and at most 1.")
    if not all(0 < one < 1 for one in prevalence or ()):
        raise typer.BadParameter("give a number between 0 and 1.", param_hint="--prevalence")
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
