"""The command that matches images to a spreadsheet."""

from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import mmrnet
from mmrnet.cli.options import IdColumn, Label, Overwrite, Positive, usage_errors, writable
from mmrnet.cli.terminal import printable, progress_display


def cohort(
    folders: Annotated[
        list[str], Argument(metavar="[SITE=]FOLDER...", help="The folders of exported images.")
    ],
    labels: Annotated[Path, Option(help="A CSV, TSV or xlsx table with ids and labels.")],
    out: Annotated[Path, Option(callback=writable, help="The table to write.")] = Path(
        "cohort.csv"
    ),
    id_column: IdColumn = None,
    patient: Annotated[
        str | None, Option(metavar="COL", help="The column that names the patient.")
    ] = None,
    label: Label = None,
    positive: Positive = None,
    keep: Annotated[
        list[str] | None,
        Option(metavar="COL", help="Copy this identifying column too. May be repeated."),
    ] = None,
    where: Annotated[
        list[str] | None,
        Option(
            metavar="COL=VALUE",
            help="Keep only the patients who meet this condition, which may also use !=, <, <=, > "
            "or >=. May be repeated.",
        ),
    ] = None,
    before: Annotated[
        str | None, Option(metavar="COL", help="Keep images taken on or before this column's date.")
    ] = None,
    within: Annotated[
        int | None, Option(min=0, metavar="DAYS", help="Limit --before to this many days.")
    ] = None,
    test_from: Annotated[
        datetime | None,
        Option(formats=["%Y-%m-%d"], help="Test on the patients from this date on."),
    ] = None,
    external: Annotated[
        list[str] | None, Option(metavar="SITE", help="Test on this site. May be repeated.")
    ] = None,
    recipe: Annotated[str | None, Option(help="Look for the images that this recipe uses.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Match exported images to a spreadsheet, and write a cohort table for training."""
    from mmrnet.tables.cohorts.inclusion_criteria import Condition

    if within is not None and not before:
        raise typer.BadParameter("name the date with --before COL.", param_hint="--within")
    with usage_errors("--where"):
        list(map(Condition.parse, where or ()))
    with progress_display() as progress:
        built = mmrnet.build_cohort(
            list(map(_site_and_folder, folders)),
            labels,
            out,
            id_column=id_column,
            patient_column=patient,
            label_column=label,
            positive=positive,
            keep=keep or (),
            where=where or (),
            before=before,
            within_days=within,
            test_from=test_from.date() if test_from else None,
            external=external or (),
            recipe=recipe,
            overwrite=overwrite,
            progress=progress,
        )
    lines = [
        *built.notes,
        f"{built.path}: {built.patients} patients ({_counts(built.classes)}), "
        f"{built.studies} studies",
    ]
    if built.splits:
        lines.append(f"Split: {_counts(built.splits)}")
    if built.excluded:
        total = sum(built.excluded.values())
        lines.append(
            f"{built.excluded_path}: {total} studies or rows left out ({_counts(built.excluded)})"
        )
    typer.echo("\n".join(map(printable, lines)))


def _site_and_folder(text: str) -> tuple[str, str]:
    site, _, folder = text.partition("=")
    return (site, folder) if folder and not Path(text).exists() else ("", text)


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name}: {count}" for name, count in counts.items())
