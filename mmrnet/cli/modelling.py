"""The commands that make a model or use one."""

import shlex
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

import mmrnet
from mmrnet.cli.options import (
    Clinical,
    ModelFolder,
    Out,
    Overwrite,
    Positive,
    RuntimeOption,
    Scheduler,
    Subgroups,
    out_folder,
)
from mmrnet.cli.reports import show_run
from mmrnet.cli.terminal import complain, printable, progress_display

__all__ = ["calibrate", "demo", "evaluate", "fuse", "predict", "train"]

Cohort = Annotated[Path, typer.Argument(help="A table with patient_id, path and label.")]
TimeLimit = Annotated[
    float | None, typer.Option(min=1, metavar="SECONDS", help="Give up reading a study after this.")
]
Label = Annotated[
    list[str] | None,
    typer.Option(metavar="COL", help="The label column; or four times, the MMR stains' columns."),
]


def demo(
    out: Annotated[
        Path | None, typer.Option(callback=out_folder, help="The default is mmrnet-demo.")
    ] = None,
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
    label: Label = None,
    positive: Positive = None,
    subgroup: Subgroups = None,
    clinical: Clinical = None,
    scheduler: Scheduler = None,
    time_limit: TimeLimit = None,
    overwrite: Overwrite = False,
) -> None:
    """Train a model and test it. The same command resumes a run that was stopped."""
    from mmrnet.model.recipe import parse_yaml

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
            label=label or (),
            positive=positive,
            subgroups=subgroup or (),
            clinical=clinical or (),
            scheduler=scheduler,
            time_limit_s=time_limit,
            overwrite=overwrite,
            progress=progress,
        )
    show_run(run)


def evaluate(
    cohort: Cohort,
    out: Out,
    model: ModelFolder = None,
    label: Label = None,
    positive: Positive = None,
    subgroup: Subgroups = None,
    clinical: Clinical = None,
    scheduler: Scheduler = None,
    time_limit: TimeLimit = None,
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
            label=label or (),
            positive=positive,
            subgroups=subgroup or (),
            clinical=clinical or (),
            scheduler=scheduler,
            time_limit_s=time_limit,
            overwrite=overwrite,
            progress=progress,
        )
    show_run(run)


def calibrate(
    cohort: Cohort,
    out: Annotated[Path, typer.Option(callback=out_folder, help="A new folder for the new model.")],
    model: ModelFolder = None,
    sensitivity: Annotated[float, typer.Option(help="The share of positives to keep.")] = 0.95,
    specificity: Annotated[float, typer.Option(help="The share of negatives to spare.")] = 0.9,
    confidence: Annotated[float, typer.Option(help="How sure each share is to hold.")] = 0.95,
    label: Label = None,
    positive: Positive = None,
) -> None:
    """Refit a model's calibration, cut-offs and domain gate on new labelled cases."""
    if not all(0 < share < 1 for share in (sensitivity, specificity, confidence)):
        raise typer.BadParameter("give each share as a number between 0 and 1.")
    with progress_display() as progress:
        new = mmrnet.calibrate(
            cohort,
            model,
            out,
            sensitivity=sensitivity,
            specificity=specificity,
            confidence=confidence,
            label=label or (),
            positive=positive,
            progress=progress,
        )
    typer.echo(
        f"{out}: model {new.model.id}, from {new.patients} patients; {new.excluded} left out."
    )
    for line in (*new.model.warnings, new.guarantee):
        typer.echo(printable(line))


def fuse(
    cohorts: Annotated[list[Path], typer.Argument(help="A cohort table for each model.")],
    models: Annotated[list[Path], typer.Option("--model", help="Twice, in the tables' order.")],
    out: Out,
    label: Label = None,
    positive: Positive = None,
    subgroup: Subgroups = None,
    overwrite: Overwrite = False,
) -> None:
    """Join a CT model and a slide model, on patients who are new to both."""
    with progress_display() as progress:
        run = mmrnet.fuse(
            cohorts,
            models,
            out,
            label=label or (),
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
    out: Annotated[
        Path | None, typer.Option(callback=out_folder, help="Also save results and pictures here.")
    ] = None,
    series: Annotated[
        str | None,
        typer.Option(
            help="Use this series, by number or UID. Add :cropped if it was cut on purpose."
        ),
    ] = None,
    mpp: Annotated[str | None, typer.Option(help="A slide's true microns per pixel.")] = None,
    outlines: Annotated[str | None, typer.Option(help="A slide's tumour, as GeoJSON.")] = None,
    mask: Annotated[str | None, typer.Option(help="The tumour, for a model that needs it.")] = None,
    segment: Annotated[
        str | None, typer.Option(help="Which label of the mask is the tumour, by number or name.")
    ] = None,
    subtype: Annotated[str, typer.Option(help="For a model with cut-offs by subtype.")] = "",
    subtypes: Annotated[Path | None, typer.Option(help="A table of ids and subtypes.")] = None,
    runtime: RuntimeOption = "auto",
) -> None:
    """Give one result for each study. Exit status 1 means that one was refused."""
    from mmrnet.model.folder import is_fused

    options = {"series": series, "mpp": mpp, "outlines": outlines, "mask": mask, "segment": segment}
    if model and is_fused(model):
        if any([*options.values(), subtype, subtypes]):
            raise typer.BadParameter("a fused model takes no option about the images.")
        fused = mmrnet.load_fused(model, runtime=runtime)
        return _show([fused.predict(*paths, out=out)], fused.classes.positive, as_json)
    loaded = mmrnet.load_model(model, runtime=runtime)
    if unknown := [name for name in options.keys() - loaded.finder.options if options[name]]:
        raise typer.BadParameter(f"a {loaded.recipe.modality} model takes no --{unknown[0]}.")
    if segment and not mask:
        raise typer.BadParameter("--segment names a label of a mask. Give --mask too.")
    if (mask or outlines) and len(paths) > 1:
        raise typer.BadParameter(
            f"--{'mask' if mask else 'outlines'} belongs to one patient. Give one path with it."
        )
    by = loaded.recipe.decision.by
    if (subtype or subtypes) and not by:
        raise typer.BadParameter("this model's cut-offs do not depend on a subtype.")
    if subtype and subtypes:
        raise typer.BadParameter("give --subtype or --subtypes, not both.")
    from mmrnet.tables import read_subtypes

    levels = read_subtypes(subtypes, by) if subtypes and by else subtype
    each = (loaded.predict_each(path, subtype=levels, out=out, **options) for path in paths)
    _show(chain.from_iterable(each), loaded.manifest.classes.positive, as_json)


def _show(results: Iterable["mmrnet.Result"], positive: str, as_json: bool) -> None:
    refused = False
    for result in results:
        refused |= result.status == "refused"
        if as_json:
            typer.echo(result.to_json())
        if result.status == "refused":
            complain(str(result.reason))
        elif not as_json:
            typer.echo("\n".join(map(printable, result.to_text(positive).splitlines())))
    if refused:
        raise typer.Exit(1)
