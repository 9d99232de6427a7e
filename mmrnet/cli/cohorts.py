"""The command that matches images to a spreadsheet."""

from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

import mmrnet
from mmrnet.cli.options import Overwrite, Positive, writable
from mmrnet.cli.terminal import printable, progress_display

__all__ = ["cohort"]


def cohort(
    folders: Annotated[
        list[str], typer.Argument(metavar="[SITE=]FOLDER...", help="Each site's exported images.")
    ],
    labels: Annotated[Path, typer.Option(help="A CSV, TSV or xlsx table with ids and labels.")],
    out: Annotated[Path, typer.Option(callback=writable, help="The cohort table to write.")] = Path(
        "cohort.csv"
    ),
    id_column: Annotated[
        str | None, typer.Option("--id", metavar="COL", help="The column that matches the images.")
    ] = None,
    patient: Annotated[
        str | None, typer.Option(metavar="COL", help="The column that names the patient.")
    ] = None,
    label: Annotated[
        list[str] | None,
        typer.Option(metavar="COL", help="The label's column. Repeat it for the four IHC columns."),
    ] = None,
    positive: Positive = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="COL", help="Copy a column that may identify someone. Repeatable."),
    ] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="COL=VALUE", help="Keep these; also != < <= > >=. May be repeated."),
    ] = None,
    before: Annotated[
        str | None, typer.Option(metavar="COL", help="Keep images taken up to this column's date.")
    ] = None,
    within: Annotated[
        int | None, typer.Option(min=0, metavar="DAYS", help="At most this long before it.")
    ] = None,
    test_from: Annotated[
        datetime | None,
        typer.Option(formats=["%Y-%m-%d"], help="Test on the patients from this date on."),
    ] = None,
    external: Annotated[
        list[str] | None, typer.Option(metavar="SITE", help="Test on this site. May be repeated.")
    ] = None,
    recipe: Annotated[str | None, typer.Option(help="Says which images to look for.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Match exported images to a spreadsheet, and write the table that train takes."""
    from mmrnet.tables.cohorts.inclusion_criteria import Condition

    if within is not None and not before:
        raise typer.BadParameter("name the date with --before COL.", param_hint="--within")
    for text in where or []:
        try:
            Condition.parse(text)
        except ValueError as error:
            raise typer.BadParameter(str(error), param_hint="--where") from None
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
