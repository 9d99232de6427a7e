"""The commands that make a model or use one."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

import mmrnet
from mmrnet.cli.options import ModelFolder, Out, Overwrite, Positive, RuntimeOption, Subgroups
from mmrnet.cli.reports import show_run
from mmrnet.cli.terminal import complain, printable, progress_display

__all__ = ["demo", "evaluate", "predict", "train"]

Cohort = Annotated[Path, typer.Argument(help="A table with patient_id, path and label.")]


def demo(
    out: Annotated[Path | None, typer.Option(help="The default is mmrnet-demo.")] = None,
    slides: Annotated[bool, typer.Option("--slides", help="Make slides, and not CT.")] = False,
) -> None:
    """Make phantom studies, train a small model on them, test it, and predict one."""
    out = out or Path("mmrnet-demo-slides" if slides else "mmrnet-demo")
    with progress_display() as progress:
        run = mmrnet.demo(out, modality="slide" if slides else "ct", progress=progress)
    show_run(run)
    from mmrnet.tables import read_table

    case = read_table(out / "predictions.csv").iloc[0]
    study = Path(case["path"])
    typer.echo("\nOne of the test phantoms:\n")
    predict([study], model=out / "model", out=out / "example")
    typer.echo(
        "\nNext:\n"
        f"  Open {out / 'report.html'} in a browser, and the pictures in {out / 'example'}.\n"
        f"  mmrnet predict {shlex.quote(str(study))} --model {shlex.quote(str(out / 'model'))}\n"
        "With your own export and spreadsheet:\n"
        "  mmrnet cohort EXPORT --labels patients.xlsx --out cohort.csv\n"
        f"  mmrnet train cohort.csv --out run{'' if slides else ' --recipe ct-quick'}"
    )


def train(
    cohort: Cohort,
    out: Out,
    recipe: Annotated[
        str | None,
        typer.Option(
            help="A name or YAML file. Default: mmrnet (no GPU? use ct-quick) or slide-msi."
        ),
    ] = None,
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change the recipe; may be repeated."),
    ] = None,
    positive: Positive = None,
    subgroup: Subgroups = None,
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
            subgroups=subgroup or (),
            overwrite=overwrite,
            progress=progress,
        )
    show_run(run)


def evaluate(
    cohort: Cohort,
    out: Out,
    model: ModelFolder = None,
    positive: Positive = None,
    subgroup: Subgroups = None,
    runtime: RuntimeOption = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Measure a model on a labelled cohort, at its frozen cut-off."""
    loaded = mmrnet.load_model(model, runtime=runtime)
    with progress_display() as progress:
        run = mmrnet.evaluate(
            cohort,
            loaded,
            out,
            positive=positive,
            subgroups=subgroup or (),
            overwrite=overwrite,
            progress=progress,
        )
    show_run(run)


def predict(
    paths: Annotated[
        list[Path], typer.Argument(help="DICOM, zip, NIfTI or slide files, or folders.")
    ],
    model: ModelFolder = None,
    as_json: Annotated[bool, typer.Option("--json", help="One line of JSON a study.")] = False,
    out: Annotated[Path | None, typer.Option(help="Also save results and pictures here.")] = None,
    series: Annotated[str | None, typer.Option(help="Use this series, by number or UID.")] = None,
    mpp: Annotated[str | None, typer.Option(help="A slide's true microns per pixel.")] = None,
    outlines: Annotated[str | None, typer.Option(help="A slide's tumour, as GeoJSON.")] = None,
    subtype: Annotated[str, typer.Option(help="For a model with cut-offs by subtype.")] = "",
    subtypes: Annotated[Path | None, typer.Option(help="A table of ids and subtypes.")] = None,
    runtime: RuntimeOption = "auto",
) -> None:
    """Give one result for each study. Exit status 1 means that one was refused."""
    loaded = mmrnet.load_model(model, runtime=runtime)
    options = {"series": series, "mpp": mpp, "outlines": outlines}
    if unknown := [name for name in options.keys() - loaded.modality.options if options[name]]:
        raise typer.BadParameter(f"a {loaded.recipe.modality} model takes no --{unknown[0]}.")
    by = loaded.recipe.decision.by
    if (subtype or subtypes) and not by:
        raise typer.BadParameter("this model's cut-offs do not depend on a subtype.")
    if subtype and subtypes:
        raise typer.BadParameter("give --subtype or --subtypes, not both.")
    from mmrnet.tables import read_subtypes

    levels = read_subtypes(subtypes, by) if subtypes and by else subtype
    refused = False
    for path in paths:
        for result in loaded.predict_each(path, subtype=levels, out=out, **options):
            refused |= result.status == "refused"
            if as_json:
                typer.echo(result.to_json())
            if result.status == "refused":
                complain(str(result.reason))
            elif not as_json:
                for line in result.to_text(loaded.manifest.classes.positive).splitlines():
                    typer.echo(printable(line))
    if refused:
        raise typer.Exit(1)
