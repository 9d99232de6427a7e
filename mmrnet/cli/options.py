"""Options that several commands share."""

import os
from pathlib import Path
from typing import Annotated

import typer

from mmrnet.errors import RunError
from mmrnet.hardware import RuntimeName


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


Clinical = Annotated[
    list[str] | None,
    typer.Option(metavar="COL", help="Set the model against a baseline from these columns."),
]
ModelFolder = Annotated[
    Path | None, typer.Option("--model", envvar="MMRNET_MODEL", help="A folder that train made.")
]
Out = Annotated[Path, typer.Option(callback=out_folder, help="The folder to write to.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace earlier work in --out.")]
Positive = Annotated[str | None, typer.Option(help="The label of the positive class.")]
RuntimeOption = Annotated[
    RuntimeName, typer.Option(help="What runs the networks; torch is the float32 reference.")
]
Scheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Use this Dask scheduler's workers.")
]
Subgroups = Annotated[
    list[str] | None,
    typer.Option(metavar="COL[=CUTS]", help="Also report by this column, as in age=50,70."),
]
