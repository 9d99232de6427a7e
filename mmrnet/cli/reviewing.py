"""The command that opens the review page."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import mmrnet
from mmrnet.cli.options import Settings, parse_settings


def review(
    source: Annotated[
        Path,
        Argument(
            metavar="COHORT|RUN",
            help="A cohort table, to check with its labels hidden, or a run, to see its errors.",
        ),
    ],
    cohort: Annotated[
        Path | None, Option(help="A run's cohort table, if the run does not know where that is.")
    ] = None,
    model: Annotated[
        Path | None, Option(help="A trained model. One of ct-tumour proposes each tumour.")
    ] = None,
    recipe: Annotated[
        str | None, Option(help="The recipe that you will train with, if you give no model.")
    ] = None,
    changes: Settings = None,
    reader: Annotated[
        str | None,
        Option(metavar="NAME", help="Who makes the corrections. The default is your login name."),
    ] = None,
    port: Annotated[
        int, Option(min=0, max=65535, help="The port on 127.0.0.1. With 0, any free one.")
    ] = 0,
    no_browser: Annotated[
        bool, Option("--no-browser", help="Print the address, and open no browser.")
    ] = False,
) -> None:
    """See every patient in a browser, correct the series, and click the tumour."""
    mmrnet.serve_review(
        source,
        cohort=cohort,
        model=model,
        recipe=recipe,
        settings=parse_settings(changes) if changes else None,  # Parsing has slow imports.
        reader=reader,
        port=port,
        open_browser=not no_browser,
        announce=typer.echo,
    )
