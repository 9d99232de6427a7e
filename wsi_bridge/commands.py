"""The command that this package adds to `mmrnet`. Nothing slow is imported until it runs."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import wsi_bridge
from mmrnet.cli.options import Overwrite, writable
from mmrnet.cli.terminal import printable, progress_display


def _positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < float("inf"):
        raise typer.BadParameter("it must be above 0.")
    return value


def train_tumour(
    out: Annotated[
        Path, typer.Option(callback=writable, help="The file to write, such as finder.safetensors.")
    ],
    data: Annotated[
        Path | None,
        typer.Argument(
            help="A folder of tiles for each class, images/ and masks/, or outlined slides."
        ),
    ] = None,
    published: Annotated[
        str | None,
        typer.Option("--import", metavar="NAME", help="Import this timm classifier as it is."),
    ] = None,
    mpp: Annotated[
        float | None, typer.Option(callback=_positive, help="Microns per pixel of the images.")
    ] = None,
    tumour: Annotated[
        list[str] | None,
        typer.Option(help="A class or mask value that is tumour. You may repeat it."),
    ] = None,
    kind: Annotated[
        Literal["classifier", "fcn", "deeplabv3"] | None,
        typer.Option(help="The default is classifier for class folders, and otherwise fcn."),
    ] = None,
    stain: Annotated[
        Literal["none", "macenko"], typer.Option(help="How the finder's tiles are normalised.")
    ] = "none",
    normalised: Annotated[
        bool | None, typer.Option("--normalised", help="The images are Macenko-normalised already.")
    ] = None,
    tile_um: Annotated[
        float | None, typer.Option(callback=_positive, help="The side of a tile in microns.")
    ] = None,
    tile_px: Annotated[
        int | None, typer.Option(min=32, max=4096, help="The side of a tile in pixels.")
    ] = None,
    network: Annotated[
        str | None, typer.Option(help="The timm network to train. The default is resnet50.")
    ] = None,
    pretrained: Annotated[bool | None, typer.Option(help="Start from pretrained weights.")] = None,
    weights: Annotated[Path | None, typer.Option(help="A file of the network's weights.")] = None,
    epochs: Annotated[
        int | None, typer.Option(min=1, help="The number of passes over the tiles.")
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(min=2, help="The number of tiles in each training step.")
    ] = None,
    learning_rate: Annotated[
        float | None,
        typer.Option(callback=_positive, help="The learning rate of the Adam optimiser."),
    ] = None,
    seed: Annotated[
        int | None,
        typer.Option(min=0, max=2**31, help="The random seed of the split and the training."),
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Train or import a tumour finder for slides. Repeat the command to resume a stopped run."""
    shared = _given(mpp=mpp, tumour=tumour, stain=stain, tile_px=tile_px, weights=weights)
    training = _given(
        kind=kind,
        normalised=normalised,
        tile_um=tile_um,
        network=network,
        pretrained=pretrained,
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=learning_rate,
        seed=seed,
    )
    if published and not data:
        if training:
            name = next(iter(training)).replace("_", "-")
            raise typer.BadParameter(f"--{name} is for training, and --import does none.")
        if mpp is None:
            raise typer.BadParameter("give the µm/px that it was trained on with --mpp.")
        finder = wsi_bridge.import_tumour(published, out, overwrite=overwrite, **shared)
    elif data and not published:
        with progress_display() as progress:
            finder = wsi_bridge.train_tumour(
                data, out, overwrite=overwrite, progress=progress, **shared, **training
            )
    else:
        raise typer.BadParameter("give either a folder to train on, or --import NAME.")
    for line in finder.card.to_text().splitlines():
        typer.echo(printable(line))
    typer.echo(f"Use it with: mmrnet train ... --set slide.tumour.finder={out}")


def _given(**options: Any) -> dict[str, Any]:
    """Leave out the options that were not given, so that each default is written once."""
    return {name: value for name, value in options.items() if value is not None}
