"""The command that checks an installation."""

import typer

import mmrnet
from mmrnet.cli.options import ModelFolder
from mmrnet.cli.terminal import complain, printable

__all__ = ["doctor"]


def doctor(model: ModelFolder = None) -> None:
    """Show versions, decoders, the device and a model's precision. Exit status 1 means a fault."""
    checkup = mmrnet.doctor(model)
    for heading, findings in checkup.sections.items():
        typer.echo(heading)
        for name, text in findings.items():
            typer.echo(printable(f"  {name}: {text}"))
    if not model:
        typer.echo("Add --model DIR to check a model, and see the precision that it runs in.")
    for fault in checkup.faults:
        complain(fault)
    if checkup.faults:
        raise typer.Exit(1)
