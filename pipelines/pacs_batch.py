"""Pull CT studies from a PACS, score them, and send the results back. Made for cron or a timer.

    python pipelines/pacs_batch.py --pull-from PACS@HOST:104 --days 3 --model DIR --out DIR \\
        --send-to PACS@HOST:104 --eligible accessions=FILE

With --root in place of --pull-from, it scores a folder that something else fills, and deletes
nothing. It exits with 1 if anything is left for the next run to try again.
The guide is docs/how-to/pulling.md.
"""

import logging
import signal
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import mmrnet
from mmrnet.cli import pacs, run_script
from mmrnet.cli.configuration import Config
from mmrnet.cli.options import Facts, ModelFolder, Out
from mmrnet.cli.terminal import timestamp_logs
from mmrnet.inference.given import FactTable
from mmrnet.pacs import defaults
from mmrnet.pacs.peers import parse_destination
from mmrnet.pacs.query import discard_pulled, pull, pull_again, pulled_root

log = logging.getLogger("mmrnet.pacs_batch")
DATE = ["%Y-%m-%d", "%Y%m%d"]


def main(
    context: typer.Context,
    out: Out,
    pull_from: Annotated[str | None, Option(help="The PACS, as AET@HOST:PORT or a URL.")] = None,
    root: Annotated[Path | None, Option(help="Score this folder, and pull nothing.")] = None,
    days: Annotated[int, Option(min=1, help="Pull the studies of this many days.")] = 3,
    first: Annotated[datetime | None, Option(formats=DATE, help="Pull from this day on.")] = None,
    last: Annotated[datetime | None, Option(formats=DATE, help="Pull up to this day.")] = None,
    accessions: Annotated[Path | None, Option(help="Pull those that this file lists.")] = None,
    move_to: Annotated[str | None, Option(help="Listen on this HOST:PORT for C-MOVE.")] = None,
    keep_days: Annotated[float, Option(help="Delete pulled images after this many days.")] = 2,
    model: ModelFolder = None,
    facts: Facts = None,
    send_to: pacs.SendTo = None,
    ae_title: pacs.AeTitle = defaults.AE_TITLE,
    eligible: pacs.Eligible = None,
    hold_hours: pacs.HoldHours = defaults.HOLD_HOURS,
    ask_archive: pacs.AskArchive = True,
    resend: pacs.Resend = False,
    retry: pacs.Retry = False,
    time_limit: pacs.TimeLimit = defaults.TIME_LIMIT_S,
    config: Config = None,
) -> None:
    timestamp_logs()
    source, which = (
        one_of(context, "pull_from", "root"),
        one_of(context, "days", "first", "accessions"),
    )
    if not source:
        context.fail("Give --pull-from or --root.")
    is_pulling, folder = source == "pull_from", out / "pulled"
    end = last.date() if last else date.today()
    wanted = {"dates": (first.date() if which == "first" else end - timedelta(days - 1), end)}
    if is_pulling and which == "accessions":
        wanted = {"accessions": accessions.read_text("utf-8-sig").splitlines()}
    # Whatever would stop the scoring comes first, so that no image is pulled in vain.
    destination = pacs.checked_destination(send_to, eligible, ae_title)
    loaded = mmrnet.load_model(model)
    if facts:
        FactTable(facts, loaded.manifest.clinical)

    def fetch() -> bool:
        """Tell whether everything came. If not, what is here is still worth scoring."""
        peer = parse_destination(pull_from, calling_ae=ae_title)
        try:
            return not pull(
                peer, folder, **wanted, move_to=address(move_to), audit_folder=out
            ).failed
        except ValueError as error:
            context.fail(str(error))
        except mmrnet.MmrnetError as error:
            log.error("%s", error)
        return False

    for _ in range(2):
        all_came = fetch() if is_pulling else True
        done = mmrnet.batch(
            pulled_root(folder) if is_pulling else root,
            loaded,
            out,
            send_to=destination,
            eligible=eligible,
            facts=facts,
            hold_hours=hold_hours,
            ask_archive=ask_archive,
            resend=resend,
            retry=retry,
            time_limit_s=time_limit,
            settle_s=0 if is_pulling else defaults.SETTLE_S,  # A pulled study appears whole.
        )
        if not (is_pulling and done.needs_images):
            break
        pull_again(
            folder, done.needs_images
        )  # They became eligible after their images were deleted.
    log.info("Scored %d studies; %d results are undelivered.", done.scored, done.unsent)
    if is_pulling and not done.status.waiting:
        discard_pulled(folder, keep_days=keep_days, but=done.held)
    if done.unsent or not all_came:
        raise typer.Exit(1)


def one_of(context: typer.Context, *names: str) -> str | None:
    """Return which of these exclusive options is given. The command line wins over the file."""
    for source in ("COMMANDLINE", "DEFAULT_MAP"):
        given = [name for name in names if context.get_parameter_source(name).name == source]
        if len(given) > 1:
            context.fail(f"Give only one of --{' and --'.join(given).replace('_', '-')}.")
        if given:
            return given[0]
    return None


def address(text: str | None) -> tuple[str, int] | None:
    host, _, port = (text or "").rpartition(":")
    if text and not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(f"--move-to must be HOST:PORT, and is {text!r}.")
    return (host.strip("[]"), int(port)) if text else None


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    run_script(main, __doc__)
