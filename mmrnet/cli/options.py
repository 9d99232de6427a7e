"""The options that several commands share, and the checks that apply to all options."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand

import mmrnet
from mmrnet.errors import PeerError, RunError
from mmrnet.hardware import RuntimeName


class StrictCommand(TyperCommand):
    """A command that refuses a second value where it can use only one."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            is_flag = getattr(option, "is_flag", False) and not option.secondary_opts
            if count > 1 and not (option.multiple or is_flag):
                ctx.fail(f"{option.opts[0]} is given more than once, but takes one value.")
        return super().parse_args(ctx, args)


@contextmanager
def usage_errors(option: str | None = None) -> Iterator[None]:
    """Report a bad argument within the block as a mistake in the command line."""
    try:
        yield
    except (ValueError, PeerError) as error:
        raise typer.BadParameter(str(error), param_hint=option) from None


def parse_pairs(pairs: list[str] | None, option: str) -> dict[str, str]:
    """Return the keys and values of a repeated option that takes KEY=VALUE."""
    texts: dict[str, str] = {}
    with usage_errors(option):
        for pair in pairs or ():
            key, equals, value = map(str.strip, pair.partition("="))
            if not equals:
                raise ValueError(f"{pair!r} is not KEY=VALUE.")
            if texts.setdefault(key, value) != value:
                raise ValueError(f"{key} is both {texts[key]!r} and {value!r}.")
    return texts


def parse_settings(changes: list[str] | None) -> dict[str, object]:
    """Return the recipe's keys and values that the `--set` options give."""
    from mmrnet.model.recipe import parse_yaml

    texts = parse_pairs(changes, "--set")
    return {key: parse_yaml(text, name=f"--set {key}={text}") for key, text in texts.items()}


def subtypes_for(model: "mmrnet.Model", subtype: str, table: Path | None) -> str | dict[str, str]:
    """Return the one subtype that `--subtype` gives, or each patient's from `--subtypes`."""
    from mmrnet.tables import read_subtypes

    column = model.recipe.decision.by
    if (subtype or table) and not column:
        raise typer.BadParameter("this model's cut-offs do not depend on a subtype.")
    if subtype and table:
        raise typer.BadParameter("give --subtype or --subtypes, not both.")
    return read_subtypes(table, column) if table and column else subtype


def check_segment(segment: str | None, mask: str | None, point: str | None) -> None:
    if segment and not (mask or point):
        raise typer.BadParameter("--segment names a part of a file. Give --mask or --point too.")


def writable(target: Path | None) -> Path | None:
    """Refuse an output that cannot be written before the work, and not after it."""
    if target:
        nearest = next(one for one in (target, *target.absolute().parents) if one.exists())
        if nearest != target and not nearest.is_dir():
            raise RunError(
                f"{target} cannot be written: {nearest} is a file. Choose another place."
            )
        folder = nearest if nearest.is_dir() else nearest.absolute().parent
        if not os.access(folder, os.W_OK | os.X_OK):
            raise RunError(f"You may not write in {folder}. Choose another place for {target}.")
    return target


def out_folder(target: Path | None) -> Path | None:
    """Refuse an output folder that cannot be made or written."""
    if target and target.is_file():
        raise RunError(f"{target} is a file. Give a folder to write to.")
    return writable(target)


AsJson = Annotated[bool, Option("--json", help="Print one line of JSON for each study.")]
Clinical = Annotated[
    list[str] | None,
    Option(metavar="COL", help="Compare the model with this clinical column. May be repeated."),
]
Cohort = Annotated[Path, Argument(help="A table with the columns patient_id, path and label.")]
Facts = Annotated[
    Path | None, Option(metavar="TABLE", help="A table of each patient's clinical facts.")
]
IdColumn = Annotated[
    str | None, Option("--id", metavar="COL", help="The column whose ids match the images.")
]
Label = Annotated[
    list[str] | None,
    Option(metavar="COL", help="The column of the labels. Repeat it for the four IHC columns."),
]
Mask = Annotated[
    str | None, Option(help="A mask of the tumour: NIfTI, NRRD, MHA, DICOM SEG or RTSTRUCT.")
]
ModelFolder = Annotated[
    Path | None, Option("--model", envvar="MMRNET_MODEL", help="The folder of a trained model.")
]
Out = Annotated[Path, Option(callback=out_folder, help="The folder to write to.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what --out already holds.")]
Point = Annotated[
    str | None,
    Option(
        help="A point in the tumour: 'X Y Z' in DICOM patient mm, "
        "'series 4 image 57 pixel 251 310', or a point list of 3D Slicer."
    ),
]
Positive = Annotated[str | None, Option(help="The label of the positive class, such as dMMR.")]
RuntimeOption = Annotated[
    RuntimeName, Option(help="How the networks are run. 'torch' is the float32 reference.")
]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="Run the work on this Dask scheduler's workers.")
]
Segment = Annotated[
    str | None, Option(help="The number or name of the tumour in the mask or the point list.")
]
Series = Annotated[
    str | None,
    Option(help="Use the series with this number or UID. Add :cropped if it was cut on purpose."),
]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change one key of the recipe. May be repeated."),
]
Subgroups = Annotated[
    list[str] | None,
    Option(metavar="COL[=CUTS]", help="Also report by this column, as in sex or age=50,70."),
]
Subtypes = Annotated[Path | None, Option(help="A table that gives each patient's subtype.")]
