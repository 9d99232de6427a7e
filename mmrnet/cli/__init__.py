"""The `mmrnet` command. Each subcommand imports what it needs when it runs."""

import gc
import logging
import os
import signal
import sys
from importlib.metadata import entry_points
from importlib.metadata import version as installed_version
from typing import Annotated

import typer

from mmrnet.cli import cohorts, modelling, operating, pacs, reports, studies
from mmrnet.cli import doctor as checkups
from mmrnet.cli.repeats import StrictCommand
from mmrnet.cli.terminal import LogLines, complain
from mmrnet.errors import MmrnetError
from mmrnet.hardware import is_out_of_memory, tune_process

__all__ = ["app", "main"]

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
_COMMANDS = (
    modelling.demo,
    cohorts.cohort,
    modelling.train,
    modelling.predict,
    modelling.evaluate,
    modelling.calibrate,
    modelling.fuse,
    reports.report,
    studies.inspect,
    studies.convert,
    pacs.batch,
    pacs.serve,
    operating.status,
    operating.monitor,
    pacs.retract,
    operating.backup,
    checkups.doctor,
)
for command in _COMMANDS:
    app.command(cls=StrictCommand)(command)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"mmrnet {installed_version('mmrnet')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Predict a tumour's molecular status from routine CT or H&E slides. For research use."""


def _noting_interrupts() -> list[int]:
    """Return a list that grows with each Ctrl-C."""
    interrupts: list[int] = []

    def interrupt(number: int, frame: object) -> None:
        interrupts.append(number)
        if len(interrupts) > 1:  # Cleaning up is taking too long for the user.
            os._exit(130)
        raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)
    return interrupts


def main() -> None:
    """Run the command. A refusal is one line on standard error, and exit status 1."""
    tune_process()
    interrupts = _noting_interrupts()
    log = logging.getLogger("mmrnet")
    log.setLevel(logging.INFO)
    log.addHandler(LogLines())
    log.propagate = False
    # Other packages' commands are loaded only when they, or the list of commands, may be wanted.
    if not sys.argv[1:] or sys.argv[1] not in {command.__name__ for command in _COMMANDS}:
        for entry in entry_points(group="mmrnet.commands"):
            app.command(entry.name, cls=StrictCommand)(entry.load())
    try:
        try:
            app()
        except BaseException:
            if not interrupts:
                raise
            # A library that is interrupted as it loads may raise anything.
            typer.echo("Stopped.", err=True)
            sys.exit(130)
    except MmrnetError as error:
        complain(str(error))
        sys.exit(1)
    except OSError as error:
        complain(f"{error.filename}: {error.strerror}." if error.filename else str(error))
        sys.exit(1)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        complain(
            "Out of memory. Close other programs or lower MMRNET_THREADS; in training, also lower "
            "training.batch_size or training.images_per_bag."
        )
        sys.exit(1)
    finally:
        gc.freeze()  # Collecting every library's objects as Python ends would take a second.
