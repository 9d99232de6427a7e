"""The command that checks an installation."""

import typer

import mmrnet
from mmrnet.cli.options import ModelFolder
from mmrnet.cli.terminal import print_error, printable


def doctor(model: ModelFolder = None) -> None:
    """Check the installation, and a model if one is given. The exit status is 1 on a fault."""
    check = mmrnet.doctor(model)
    for heading, findings in check.sections.items():
        typer.echo(heading)
        for name, text in findings.items():
            typer.echo(printable(f"  {name}: {text}"))
    if not model:
        typer.echo("Add --model DIR to check a model, and see the precision that it runs in.")
    for fault in check.faults:
        print_error(fault)
    if check.faults:
        raise typer.Exit(1)
