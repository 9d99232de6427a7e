"""The commands that run beside a PACS."""

import shlex
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import mmrnet
from mmrnet.cli.configuration import Config
from mmrnet.cli.operating import Folder, counts_line, show_declined
from mmrnet.cli.options import (
    Facts,
    ModelFolder,
    Out,
    RuntimeOption,
    Scheduler,
    Subtypes,
    out_folder,
    subtypes_for,
    usage_errors,
)
from mmrnet.cli.terminal import print_error, printable, progress_display, timestamp_logs
from mmrnet.pacs import defaults

if TYPE_CHECKING:
    from mmrnet.pacs.peers import Destination


SendTo = Annotated[
    str | None, Option(metavar="AET@HOST:PORT|URL", help="Send eligible results to this PACS.")
]
Eligible = Annotated[
    list[str] | None,
    Option(
        metavar="RULE",
        help="Send the results of these studies: all, accessions=FILE, code=VALUE or "
        "description=PATTERN. May be repeated. Without it, nothing is sent.",
    ),
]
AeTitle = Annotated[str, Option(envvar="MMRNET_AE_TITLE", help="The AE title of mmrnet itself.")]
AskArchive = Annotated[bool, Option(help="Ask the --send-to PACS how many images each study has.")]
HoldHours = Annotated[
    float,
    Option(min=0, metavar="HOURS", help="Wait this long for the rest of an incomplete study."),
]
Resend = Annotated[
    bool, Option("--resend", help="Also replace the results that another model sent.")
]
Retry = Annotated[bool, Option("--retry", help="Try again the studies that were set aside.")]
TimeLimit = Annotated[
    float, Option(min=1, metavar="SECONDS", help="Set aside a study that takes longer.")
]


def batch(
    root: Annotated[Path, Argument(help="The folder of studies or slides. It is only read.")],
    out: Out,
    model: ModelFolder = None,
    send_to: SendTo = None,
    ae_title: AeTitle = defaults.AE_TITLE,
    eligible: Eligible = None,
    resend: Resend = False,
    retry: Retry = False,
    subtypes: Subtypes = None,
    facts: Facts = None,
    settle: Annotated[
        float, Option(min=0, metavar="SECONDS", help="Skip a study that changes in this time.")
    ] = defaults.SETTLE_S,
    hold_hours: HoldHours = defaults.HOLD_HOURS,
    ask_archive: AskArchive = True,
    time_limit: TimeLimit = defaults.TIME_LIMIT_S,
    runtime: RuntimeOption = "auto",
    scheduler: Scheduler = None,
    config: Config = None,
) -> None:
    """Score the new and changed studies under a folder, and write results.csv."""
    with _stopping() as stop, progress_display() as progress:
        destination = checked_destination(send_to, eligible, ae_title)
        loaded = mmrnet.load_model(model, runtime=runtime)
        run = mmrnet.batch(
            root,
            loaded,
            out,
            send_to=destination,
            eligible=eligible,
            resend=resend,
            retry=retry,
            subtype=subtypes_for(loaded, "", subtypes),
            facts=facts,
            settle_s=settle,
            hold_hours=hold_hours,
            ask_archive=ask_archive,
            time_limit_s=time_limit,
            scheduler=scheduler,
            progress=progress,
            stop=stop,
        )
    typer.echo(printable(f"{run.results}: {run.scored} new. In all: {counts_line(run.status)}."))
    show_declined(run.status)
    if run.status.problems:
        typer.echo(printable(f"For the reasons: mmrnet status {shlex.quote(str(out))}"))
    if run.unsent and not stop.is_set():
        print_error(f"{run.unsent} result(s) could not be delivered. The next run tries again.")
        raise typer.Exit(1)


def serve(
    spool: Annotated[
        Path,
        Option(callback=out_folder, help="The folder for images, the ledger and results."),
    ],
    model: ModelFolder = None,
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on.")] = defaults.PORT,
    host: Annotated[
        str,
        Option(help="The address to listen on. If other machines can reach it, also give --allow."),
    ] = defaults.HOST,
    ae_title: AeTitle = defaults.AE_TITLE,
    allow: Annotated[
        list[str] | None,
        Option(metavar="AET[@NETWORK]", help="Accept images from this caller. May be repeated."),
    ] = None,
    tls_certificate: Annotated[Path | None, Option(help="Use TLS, with this PEM file.")] = None,
    tls_key: Annotated[Path | None, Option(help="The private key of that certificate.")] = None,
    tls_ca: Annotated[Path | None, Option(help="The authority that certifies the callers.")] = None,
    send_to: SendTo = None,
    eligible: Eligible = None,
    resend: Resend = False,
    retry: Retry = False,
    facts: Facts = None,
    quiet_time: Annotated[
        float,
        Option(min=0.1, metavar="SECONDS", help="Score a study this long after its last image."),
    ] = defaults.QUIET_S,
    keep_hours: Annotated[
        float, Option(min=0, help="Delete images this many hours after their result is sent.")
    ] = defaults.KEEP_HOURS,
    hold_hours: HoldHours = defaults.HOLD_HOURS,
    ask_archive: AskArchive = True,
    time_limit: TimeLimit = defaults.TIME_LIMIT_S,
    runtime: RuntimeOption = "auto",
    config: Config = None,
) -> None:
    """Run a DICOM node: receive CT studies, score them, and send the results back."""
    with _stopping() as stop:
        from mmrnet.pacs.peers import Tls
        from mmrnet.pacs.receiving.receiver import parse_callers

        destination = checked_destination(send_to, eligible, ae_title)
        with usage_errors("--allow"):
            parse_callers(allow or (), host)
        tls = Tls(ca=tls_ca, certificate=tls_certificate, key=tls_key)
        timestamp_logs()
        mmrnet.serve(
            mmrnet.load_model(model, runtime=runtime),
            spool,
            host=host,
            port=port,
            ae_title=ae_title,
            allow=allow or (),
            tls=None if tls == Tls() else tls,
            send_to=destination,
            eligible=eligible,
            resend=resend,
            retry=retry,
            facts=facts,
            quiet_s=quiet_time,
            keep_hours=keep_hours,
            hold_hours=hold_hours,
            ask_archive=ask_archive,
            time_limit_s=time_limit,
            stop=stop,
        )


def retract(
    folder: Folder,
    study: Annotated[
        str | None, Option(metavar="ID", help="The study's accession number, UID or key.")
    ] = None,
    model: Annotated[
        str | None, Option(metavar="ID|DIR", help="Withdraw every result of this model.")
    ] = None,
    send_to: Annotated[
        str | None,
        Option(metavar="AET@HOST:PORT|URL", help="Notify this PACS, and not the last one used."),
    ] = None,
) -> None:
    """Withdraw from the PACS the result of one study, or all the results of one model."""
    if bool(study) == bool(model):
        raise typer.BadParameter("give either --study or --model.")
    done = mmrnet.retract(folder, study=study, model=model, send_to=send_to)
    typer.echo(f"{done.results} result(s) retracted.")
    if done.unsent and done.is_running:
        typer.echo(f"The mmrnet at work in this folder will send {done.unsent} withdrawal(s).")
    elif done.unsent:
        print_error(
            f"{done.unsent} withdrawal(s) could not be delivered, so the PACS still shows those "
            "results. Run this command again, or start the node or the batch."
        )
        raise typer.Exit(1)


def checked_destination(
    send_to: str | None, eligible: list[str] | None, ae_title: str
) -> "Destination | None":
    """Check the options for sending before any slow work, and return where results go."""
    from mmrnet.pacs.eligibility import Eligibility
    from mmrnet.pacs.peers import parse_destination

    with usage_errors("--eligible"):
        Eligibility(eligible)
    with usage_errors("--send-to"):
        return None if send_to is None else parse_destination(send_to, calling_ae=ae_title)


@contextmanager
def _stopping() -> Iterator[threading.Event]:
    """Yield an event that SIGTERM and Ctrl-C set."""
    stop = threading.Event()

    def ask(*_: object) -> None:
        threading.Thread(target=stop.set).start()  # The interrupted code may hold its lock.

    before = {number: signal.signal(number, ask) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
