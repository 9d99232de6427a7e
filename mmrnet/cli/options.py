"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from mmrnet.hardware import RuntimeName

Clinical = Annotated[
    list[str] | None,
    typer.Option(metavar="COL", help="Set the model against a baseline from these columns."),
]
ModelFolder = Annotated[
    Path | None, typer.Option("--model", envvar="MMRNET_MODEL", help="A folder that train made.")
]
Out = Annotated[Path, typer.Option(help="The folder to write to.")]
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
