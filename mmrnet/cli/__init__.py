"""The `mmrnet` command line. Each subcommand is a thin call to a public Python function.

Heavy libraries are imported only inside the command that needs them, so that `--help` is quick.
"""

import gc
import logging
import os
import signal
import sys
from collections.abc import Callable
from importlib.metadata import entry_points
from importlib.metadata import version as installed_version
from typing import Annotated

import typer
from typer import Option

from mmrnet.cli import cohorts, doctor, modelling, operating, pacs, reports, reviewing, studies
from mmrnet.cli.options import StrictCommand
from mmrnet.cli.terminal import LogLines, print_error
from mmrnet.errors import MmrnetError
from mmrnet.hardware import is_out_of_memory, tune_process

__all__ = ["app", "main", "run_script"]

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
_COMMANDS = (
    modelling.demo,
    cohorts.cohort,
    reviewing.review,
    modelling.train,
    modelling.predict,
    modelling.evaluate,
    modelling.calibrate,
    modelling.fuse,
    reports.report,
    studies.inspect,
    studies.convert,
    studies.radiomics,
    pacs.batch,
    pacs.serve,
    operating.status,
    operating.monitor,
    pacs.retract,
    operating.backup,
    doctor.doctor,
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
        bool, Option("--version", callback=_show_version, help="Show the version.")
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
    """Run the `mmrnet` command."""
    # Other packages' commands are loaded only when they, or the list of commands, may be wanted.
    if not sys.argv[1:] or sys.argv[1] not in {command.__name__ for command in _COMMANDS}:
        for entry in entry_points(group="mmrnet.commands"):
            app.command(entry.name, cls=StrictCommand)(entry.load())
    _run(app)


def run_script(function: Callable[..., None], help_text: str | None) -> None:
    """Run a function as a script, whose options and errors behave as the commands' do."""
    script = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    settings = {"obj": typer.main.get_command(app)}
    script.command(cls=StrictCommand, help=help_text, context_settings=settings)(function)
    _run(script)


def _run(program: typer.Typer) -> None:
    """Bad input gives one line on standard error, and exit status 1."""
    tune_process()
    interrupts = _noting_interrupts()
    log = logging.getLogger("mmrnet")
    log.setLevel(logging.INFO)
    log.addHandler(LogLines())
    log.propagate = False
    try:
        try:
            program()
        except BaseException:
            if not interrupts:
                raise
            # A library that is interrupted as it loads may raise anything.
            typer.echo("Stopped.", err=True)
            sys.exit(130)
    except MmrnetError as error:
        print_error(str(error))
        sys.exit(1)
    except OSError as error:
        print_error(f"{error.filename}: {error.strerror}." if error.filename else str(error))
        sys.exit(1)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        print_error(
            "Out of memory. Close other programs or lower MMRNET_THREADS; in training, also lower "
            "training.batch_size or training.images_per_bag."
        )
        sys.exit(1)
    finally:
        gc.freeze()  # Collecting every library's objects as Python ends would take a second.
