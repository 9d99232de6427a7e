"""The commands that make a model or use one."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import mmrnet
from mmrnet.cli.terminal import complain, progress_display
from mmrnet.hardware import RuntimeName

if TYPE_CHECKING:
    from mmrnet.workflows.outputs import Run

__all__ = ["demo", "evaluate", "predict", "train"]

Cohort = Annotated[Path, typer.Argument(help="A table with patient_id, path and label.")]
ModelFolder = Annotated[
    Path | None, typer.Option("--model", envvar="MMRNET_MODEL", help="A folder that train made.")
]
Out = Annotated[Path, typer.Option(help="The folder to write to.")]
Positive = Annotated[str | None, typer.Option(help="The label of the positive class.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace earlier work in --out.")]
RuntimeOption = Annotated[
    RuntimeName, typer.Option(help="What runs the networks; torch is the float32 reference.")
]


def demo(out: Out = Path("mmrnet-demo")) -> None:
    """Make phantom studies, train a small model on them, test it, and predict one."""
    with progress_display() as progress:
        run = mmrnet.demo(out, progress=progress)
    _show_run(run)
    from mmrnet.tables import read_table

    case = read_table(out / "predictions.csv").iloc[0]
    study = out / "studies" / case["patient_id"]
    typer.echo("\nOne of the test phantoms:\n")
    predict([study], model=out / "model")
    typer.echo(
        "\nNext:\n"
        f"  mmrnet predict {shlex.quote(str(study))} --model {shlex.quote(str(out / 'model'))}\n"
        f"  List your own patients as in {out / 'cohort.csv'}, then:\n"
        "  mmrnet train cohort.csv --out run --recipe ct-quick"
    )


def train(
    cohort: Cohort,
    out: Out,
    recipe: Annotated[
        str, typer.Option(help="mmrnet (the paper's; wants a GPU), ct-quick, or a YAML file.")
    ] = "mmrnet",
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change the recipe; may be repeated."),
    ] = None,
    positive: Positive = None,
    overwrite: Overwrite = False,
) -> None:
    """Train a model and test it. The same command resumes a run that was stopped."""
    from mmrnet.core.recipe import parse_yaml

    settings = {}
    for change in changes or []:
        key, equals, value = change.partition("=")
        if not equals:
            raise typer.BadParameter(f"{change!r} is not KEY=VALUE.", param_hint="--set")
        settings[key.strip()] = parse_yaml(value, name=f"--set {change}")
    with progress_display() as progress:
        run = mmrnet.train(
            cohort,
            out,
            recipe=recipe,
            settings=settings,
            positive=positive,
            overwrite=overwrite,
            progress=progress,
        )
    _show_run(run)


def evaluate(
    cohort: Cohort,
    out: Out,
    model: ModelFolder = None,
    positive: Positive = None,
    runtime: RuntimeOption = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Measure a model on a labelled cohort, at its frozen cut-off."""
    loaded = mmrnet.load_model(model, runtime=runtime)
    with progress_display() as progress:
        run = mmrnet.evaluate(
            cohort, loaded, out, positive=positive, overwrite=overwrite, progress=progress
        )
    _show_run(run)


def predict(
    paths: Annotated[list[Path], typer.Argument(help="DICOM folders or zips, or NIfTI files.")],
    model: ModelFolder = None,
    as_json: Annotated[bool, typer.Option("--json", help="One line of JSON a study.")] = False,
    out: Annotated[Path | None, typer.Option(help="Also add the results to a folder.")] = None,
    series: Annotated[str | None, typer.Option(help="Use this series, by number or UID.")] = None,
    runtime: RuntimeOption = "auto",
) -> None:
    """Give one result for each study. Exit status 1 means that one was refused."""
    loaded = mmrnet.load_model(model, runtime=runtime)
    refused = False
    for path in paths:
        for result in loaded.predict_each(path, series=series):
            refused |= result.status == "refused"
            if as_json:
                typer.echo(result.to_json())
            if result.status == "refused":
                complain(str(result.reason))
            elif not as_json:
                typer.echo(result.to_text(loaded.manifest.classes.positive))
            if out:
                result.save(out)
    if refused:
        raise typer.Exit(1)


def _show_run(run: "Run") -> None:
    def figure(estimate: dict | None) -> str:
        if not estimate or estimate.get("value") is None:
            return "undefined"
        bounds = "" if estimate["low"] is None else " ({low:.2f} to {high:.2f})"
        return ("{value:.2f}" + bounds).format(**estimate)

    metrics = run.metrics
    for warning in metrics["warnings"]:
        typer.echo(warning)
    for name, cohort in metrics["cohorts"].items():
        typer.echo(
            f"{name}: {cohort['n']} patients, AUC {figure(cohort['auc'])}, sensitivity "
            f"{figure(cohort['sensitivity'])}, specificity {figure(cohort['specificity'])}"
        )
    if metrics["excluded"]:
        typer.echo(f"{metrics['excluded']} left out: see {run.folder / 'excluded.csv'}")
    typer.echo(f"Written to {run.folder}")
