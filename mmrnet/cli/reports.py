"""The command that reports on a table of predictions or on runs, and how any run is summed up."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

import mmrnet
from mmrnet.cli.options import Out, Overwrite, Positive, Subgroups, usage_errors
from mmrnet.cli.terminal import printable

if TYPE_CHECKING:
    from mmrnet.workflows.run_folder import Run


def report(
    sources: Annotated[
        list[Path],
        Argument(
            metavar="TABLE | RUN...",
            help="A table with a label and a score for each patient. Or several runs to compare "
            "or pool, each as its folder or its metrics.json.",
        ),
    ],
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
    precision: Annotated[
        list[float] | None,
        Option(help="Give the test patients needed for intervals of ± this. May be repeated."),
    ] = None,
    cohort: Annotated[
        list[str] | None, Option(help="Of several runs, take this test cohort. May be repeated.")
    ] = None,
    patients: Annotated[
        Literal["same", "different"] | None,
        Option(help="Say whether several runs share patients, where their files do not show it."),
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a statistical report on any model's predictions, or compare or pool several runs."""
    from mmrnet.stats import Targets
    from mmrnet.stats.sample_size import check_precision

    if len(sources) > 1:
        columns = (label, score, patient_id, positive, subgroup, by)
        numbers = (threshold, band, sensitivity, specificity, prevalence, precision)
        if any(columns) or any(one is not None for one in numbers):
            raise typer.BadParameter("several runs take only --cohort, --patients and --overwrite.")
        return show_run(
            mmrnet.compare_runs(
                sources, out, cohorts=cohort or (), patients=patients, overwrite=overwrite
            )
        )
    if cohort or patients or sources[0].suffix == ".json":
        raise typer.BadParameter("metrics.json, --cohort and --patients need at least two runs.")
    with usage_errors("--precision"):
        for half_width in precision or ():
            check_precision(half_width)
    if not all(0 < one <= 1 for one in (sensitivity, specificity) if one is not None):
        raise typer.BadParameter("sensitivity and specificity must be above 0 and at most 1.")
    if not all(0 < one < 1 for one in prevalence or ()):
        raise typer.BadParameter("give a number between 0 and 1.", param_hint="--prevalence")
    if not all(map(math.isfinite, [threshold or 0, *(band or ())])) or (band and band[0] > band[1]):
        raise typer.BadParameter("cut-offs must be finite, and a band's lower one comes first.")
    given = {"sensitivity": sensitivity, "specificity": specificity, "by": by}
    targets = {name: value for name, value in given.items() if value}
    run = mmrnet.write_report(
        sources[0],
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
        precisions=precision or (),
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
