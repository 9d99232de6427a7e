"""Shows progress, logs and errors, all on standard error."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import typer

LOG_PROGRESS_EVERY_S = 20


def printable(line: str) -> str:
    """Keep text from files and tags from steering the terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in line)


def print_error(message: str) -> None:
    """Say in one line why something was refused."""
    typer.echo(f"Error: {printable(message)}", err=True)


class LogLines(logging.Handler):
    """Writes to whatever standard error is at the time, which lets a progress bar make room."""

    def emit(self, record: logging.LogRecord) -> None:
        sys.stderr.write(printable(self.format(record)) + "\n")


def timestamp_logs() -> None:
    """Start each line of the log with its time, for a program that runs unattended."""
    for handler in logging.getLogger("mmrnet").handlers:
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))


@contextmanager
def progress_display() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a progress callback: bars on a terminal, and a line now and then in a log file."""
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True)
    display = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        speed_estimate_period=600,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    tasks: dict[str, bars.TaskID] = {}
    logged_at = time.monotonic()

    def show(stage: str, done: int, total: int) -> None:
        nonlocal logged_at
        first = stage not in tasks
        if first:
            tasks[stage] = display.add_task(stage, total=total, completed=done)
        display.update(tasks[stage], completed=done, total=total)
        is_due = first or time.monotonic() > logged_at + LOG_PROGRESS_EVERY_S
        if is_due and not console.is_terminal:
            left_s = display.tasks[tasks[stage]].time_remaining
            left = f", {timedelta(seconds=left_s)} left" if left_s else ""
            typer.echo(f"{stage}: {done} of {total}{left}", err=True)
            logged_at = time.monotonic()

    with display:
        yield show
