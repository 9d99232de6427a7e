"""The commands that look at studies, convert them or measure their tumours."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import mmrnet
from mmrnet.cli.options import (
    AsJson,
    Mask,
    Overwrite,
    Point,
    Scheduler,
    Segment,
    Series,
    Settings,
    check_segment,
    parse_settings,
    usage_errors,
    writable,
)
from mmrnet.cli.terminal import print_error, printable, progress_display

if TYPE_CHECKING:
    from mmrnet.ct.inspection import Inspection
    from mmrnet.ct.recipe import CtRecipe


_LISTED_FAILURES = 5

Source = Annotated[Path, Argument(help="A folder, zip, DICOMDIR or image file.")]
RecipeName = Annotated[str | None, Option(help="Choose the series as this recipe does.")]
ModelFolder = Annotated[Path | None, Option(help="Choose the series as this model does.")]


def inspect(
    path: Source,
    as_json: AsJson = False,
    picture: Annotated[
        Path | None,
        Option(callback=writable, help="Save what the networks will see, as this PNG file."),
    ] = None,
    series: Series = None,
    mask: Mask = None,
    segment: Segment = None,
    point: Point = None,
    recipe: RecipeName = None,
    model: ModelFolder = None,
) -> None:
    """List the series of each CT study, and show which one would be used and why."""
    if picture and picture.suffix.lower() != ".png":
        raise typer.BadParameter("give a name that ends in .png.", param_hint="--picture")
    check_segment(segment, mask, point)
    chosen = _recipe(recipe, model)
    rules = chosen.ct.selection if chosen else None
    folder = mmrnet.load_model(model).folder if model and picture else None
    pictures = usable = 0
    for found in mmrnet.inspect(
        path, rules=rules, series=series, mask=mask, segment=segment, point=point
    ):
        typer.echo(json.dumps(found.to_dict()) if as_json else _text(found))
        usable += found.choice is not None
        if found.choice and picture:
            target = picture.with_stem(f"{picture.stem}-{found.study.key}") if pictures else picture
            try:
                found.save_picture(target, chosen or mmrnet.load_recipe(), folder)
                typer.echo(f"Saved {target}", err=True)
                pictures += 1
            except mmrnet.MmrnetError as error:
                print_error(str(error))
    if not usable:
        print_error(str(found.reason))
    if not (pictures if picture else usable):
        raise typer.Exit(1)


def convert(
    path: Source,
    out: Annotated[
        Path, Option(callback=writable, help="A .nii or .nii.gz file, or a folder for many.")
    ],
    series: Series = None,
    study: Annotated[
        str | None, Option(help="Convert only the study with this key or UID.")
    ] = None,
    recipe: RecipeName = None,
    model: ModelFolder = None,
    overwrite: Overwrite = False,
) -> None:
    """Convert the chosen series of each CT study to NIfTI, in Hounsfield units."""
    from mmrnet.ct.conversion import INDEX, names_one_file

    with usage_errors("--out"):
        one_file = names_one_file(out)
    chosen = _recipe(recipe, model)
    rules = chosen.ct.selection if chosen else None
    converted = mmrnet.convert(
        path, out, rules=rules, series=series, study=study, overwrite=overwrite
    )
    if one_file:
        for warning in converted[0].warnings:
            typer.echo(printable(f"Warning: {warning}"), err=True)
        typer.echo(printable(f"{out}: {converted[0].series}"))
    else:
        written = sum(one.file is not None for one in converted)
        typer.echo(f"Converted {written} of {len(converted)} studies: see {out / INDEX}")


def radiomics(
    cohort: Annotated[Path, Argument(help="A table with the columns patient_id, path and mask.")],
    out: Annotated[Path, Option(callback=writable, help="The CSV file to write.")],
    model: Annotated[
        Path | None, Option(help="Measure as this model does, and let it outline unmasked tumours.")
    ] = None,
    recipe: Annotated[
        str | None, Option(help="Measure as this recipe does. The default is ct-tumour.")
    ] = None,
    changes: Settings = None,
    scheduler: Scheduler = None,
    overwrite: Overwrite = False,
) -> None:
    """Export the radiomic features of each study's tumour as a table."""
    if model and (recipe or changes):
        raise typer.BadParameter("a model has its own settings, so leave out --recipe and --set.")
    with progress_display() as progress:
        table = mmrnet.radiomics(
            cohort,
            out,
            model=model,
            recipe=recipe,
            settings=parse_settings(changes),
            overwrite=overwrite,
            scheduler=scheduler,
            progress=progress,
        )
    for patient, reason in table.failures[:_LISTED_FAILURES]:
        typer.echo(printable(f"No features for {patient}: {reason}"), err=True)
    studies = table.measured + len(table.failures)
    reasons = " Its column 'reason' says why the others failed." * bool(table.failures)
    typer.echo(f"Measured {table.measured} of {studies} studies: see {out}.{reasons}")
    if not table.measured:
        raise typer.Exit(1)


def _recipe(recipe: str | None, model: Path | None) -> "CtRecipe | None":
    """Return the recipe asked for. The default one is not loaded, because that takes time."""
    if recipe and model:
        raise typer.BadParameter("give --recipe or --model, not both.")
    if not recipe and not model:
        return None
    from mmrnet.ct.recipe import CtRecipe

    chosen = mmrnet.load_recipe(recipe) if recipe else mmrnet.load_model(model).recipe
    if not isinstance(chosen, CtRecipe):
        raise typer.BadParameter(f"{recipe or model} is not for CT.")
    return chosen


def _text(found: "Inspection") -> str:
    study, choice = found.study, found.choice
    about = {"patient": study.patient_id, "accession": study.accession, "date": study.date}
    details = "".join(f", {name} {value}" for name, value in about.items() if value)
    lines = [f"{study.path}: study {study.key}{details}"]
    for series in found.series:
        is_chosen = choice is not None and series.id == choice.series.id
        name = f' "{series.description}"' if series.description else ""
        facts = [series.modality, series.plane, f"{series.slices} image(s)"]
        if series.plane:
            facts += [
                f"{series.thickness_mm:.3g} mm thick" if series.thickness_mm else "",
                f"{series.coverage_mm:.0f} mm covered",
                f"kernel {series.kernel}" if series.kernel else "",
            ]
        mark = "*" if is_chosen else " "
        lines.append(f"{mark} Series {series.id}{name}: {', '.join(filter(None, facts))}")
        evidence = f" ({series.phase_evidence})"
        if series.plane:
            lines.append(f"      Phase: {series.phase}{evidence}")
        if choice and is_chosen:
            lines.append(f"      Chosen: {'; '.join(choice.reasons)}".replace(evidence, ""))
        elif rejection_reason := found.rejection_reason(series):
            lines.append(f"      Not used: {rejection_reason}".replace(evidence, ""))
    if marks := found.marks:
        lines += [f"  {sentence}" for sentence in marks.sentences()]
    lines += [f"  Warning: {warning}" for warning in (choice or study).warnings]
    lines += [f"  Refused: {found.reason}"] if found.reason else []
    lines += [f"  Skipped {study.skipped_files} other file(s)."] if study.skipped_files else []
    return "\n".join(map(printable, lines))
