"""The commands that make a model or use one."""

import shlex
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import mmrnet
from mmrnet.cli.options import (
    AsJson,
    Clinical,
    Cohort,
    Facts,
    Label,
    Mask,
    ModelFolder,
    Out,
    Overwrite,
    Point,
    Positive,
    RuntimeOption,
    Scheduler,
    Segment,
    Series,
    Settings,
    Subgroups,
    Subtypes,
    check_segment,
    out_folder,
    parse_pairs,
    parse_settings,
    subtypes_for,
    usage_errors,
)
from mmrnet.cli.reports import show_run
from mmrnet.cli.terminal import print_error, printable, progress_display

TimeLimit = Annotated[
    float | None, Option(min=1, metavar="SECONDS", help="Give up reading a study after this.")
]


def demo(
    out: Annotated[
        Path | None, Option(callback=out_folder, help="A new folder. The default is mmrnet-demo.")
    ] = None,
    slides: Annotated[bool, Option("--slides", help="Use slides in place of CT.")] = False,
) -> None:
    """Try mmrnet on generated phantoms: train a small model, test it, and predict one case."""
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
        Option(
            help="A recipe's name or YAML file. The default is mmrnet for CT, which needs a GPU, "
            "and slide-msi for slides. Without a GPU, use ct-quick."
        ),
    ] = None,
    changes: Settings = None,
    label: Label = None,
    positive: Positive = None,
    subgroup: Subgroups = None,
    clinical: Clinical = None,
    scheduler: Scheduler = None,
    time_limit: TimeLimit = None,
    overwrite: Overwrite = False,
) -> None:
    """Train a model and test it. To resume a stopped run, give the same command again."""
    with progress_display() as progress:
        run = mmrnet.train(
            cohort,
            out,
            recipe=recipe,
            settings=parse_settings(changes),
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
    """Measure a trained model's accuracy on a labelled cohort, at the model's own cut-off."""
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
    out: Annotated[Path, Option(callback=out_folder, help="A new folder for the new model.")],
    model: ModelFolder = None,
    sensitivity: Annotated[float, Option(help="The sensitivity to guarantee.")] = 0.95,
    specificity: Annotated[float, Option(help="The specificity to guarantee.")] = 0.9,
    confidence: Annotated[float, Option(help="The confidence level of each guarantee.")] = 0.95,
    label: Label = None,
    positive: Positive = None,
) -> None:
    """Refit a model's calibration, cut-offs and out-of-domain check on your own patients."""
    if not all(0 < share < 1 for share in (sensitivity, specificity, confidence)):
        raise typer.BadParameter(
            "sensitivity, specificity and confidence must lie between 0 and 1."
        )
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
    for line in (*new.model.warnings, *new.guarantee.splitlines()):
        typer.echo(printable(line))


def fuse(
    cohorts: Annotated[list[Path], Argument(help="A cohort table for each model.")],
    models: Annotated[list[Path], Option("--model", help="A model for each table, in order.")],
    out: Out,
    label: Label = None,
    positive: Positive = None,
    subgroup: Subgroups = None,
    overwrite: Overwrite = False,
) -> None:
    """Combine a CT model and a slide model into one, using patients who are new to both."""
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
    paths: Annotated[list[Path], Argument(help="DICOM, zip, NIfTI or slide files, or folders.")],
    model: ModelFolder = None,
    as_json: AsJson = False,
    out: Annotated[
        Path | None, Option(callback=out_folder, help="Also save results and pictures here.")
    ] = None,
    series: Series = None,
    mpp: Annotated[str | None, Option(help="The slide's true microns per pixel.")] = None,
    outlines: Annotated[str | None, Option(help="A GeoJSON file that outlines the tumour.")] = None,
    mask: Mask = None,
    segment: Segment = None,
    point: Point = None,
    subtype: Annotated[str, Option(help="The subtype, if the model's cut-offs depend on it.")] = "",
    subtypes: Subtypes = None,
    fact: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="One patient's clinical fact. May be repeated."),
    ] = None,
    facts: Facts = None,
    runtime: RuntimeOption = "auto",
) -> None:
    """Predict the status of each study or slide. The exit status is 1 if any is refused."""
    from mmrnet.inference.given import FactTable, one_patients
    from mmrnet.model.folder import is_fused

    marks = {"mask": mask, "point": point, "outlines": outlines}
    options = {"series": series, "mpp": mpp, "segment": segment, **marks}
    if model and is_fused(model):
        if any([*options.values(), subtype, subtypes, fact, facts]):
            raise typer.BadParameter(
                "a multimodal model takes no option about the images or patient."
            )
        both = mmrnet.load_fused(model, runtime=runtime)
        return _show([both.predict(*paths, out=out)], both.classes.positive, as_json)
    loaded = mmrnet.load_model(model, runtime=runtime)
    if unknown := [name for name in options.keys() - loaded.finder.options if options[name]]:
        raise typer.BadParameter(f"a {loaded.recipe.modality} model takes no --{unknown[0]}.")
    check_segment(segment, mask, point)
    if len(paths) > 1 and (
        given := [name for name, one in (marks | {"fact": fact}).items() if one]
    ):
        raise typer.BadParameter(f"--{given[0]} belongs to one patient. Give one path with it.")
    levels = subtypes_for(loaded, subtype, subtypes)
    if fact and facts:
        raise typer.BadParameter("give --fact or --facts, not both.")
    with usage_errors("--fact"):
        one_patients(loaded.manifest.clinical, own := parse_pairs(fact, "--fact"))
    known = FactTable(facts, loaded.manifest.clinical) if facts else own
    each = (
        loaded.predict_each(path, subtype=levels, facts=known, out=out, **options) for path in paths
    )
    _show(chain.from_iterable(each), loaded.manifest.classes.positive, as_json)


def _show(results: Iterable["mmrnet.Result"], positive: str, as_json: bool) -> None:
    refused = False
    for result in results:
        refused |= result.status == "refused"
        if as_json:
            typer.echo(result.to_json())
        if result.status == "refused":
            print_error(str(result.reason))
        elif not as_json:
            typer.echo("\n".join(map(printable, result.to_text(positive).splitlines())))
    if refused:
        raise typer.Exit(1)
