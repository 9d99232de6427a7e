"""Pull CT studies from a PACS, score them, and send the results back. Made for cron or a timer.

    python pipelines/pacs_batch.py --pull-from PACS@HOST:104 --days 3 --model DIR --out DIR \\
        --send-to PACS@HOST:104 --eligible accessions=FILE

With --root in place of --pull-from, it scores a folder that something else fills, and deletes
nothing. It exits with 1 if anything is left for the next run to try again. See docs/how-to/pulling.md.
"""

import argparse
import datetime
import logging
import signal
import sys
from pathlib import Path

import mmrnet
from mmrnet.cli.configuration import parse_with_config
from mmrnet.cli.repeats import StrictParser
from mmrnet.errors import MmrnetError
from mmrnet.pacs import defaults
from mmrnet.pacs.eligibility import Eligibility
from mmrnet.pacs.peers import parse_destination
from mmrnet.pacs.query import discard_pulled, pull, pull_again, pulled_root

log = logging.getLogger("mmrnet.pacs_batch")


def address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not host or not 0 < int(port) < 2**16:
        raise ValueError(text)
    return host.strip("[]"), int(port)


def arguments() -> argparse.ArgumentParser:
    parser = StrictParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    date = datetime.date.fromisoformat
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--pull-from", metavar="AET@HOST:PORT|URL")
    source.add_argument("--root", type=Path, help="a folder of studies, which is only read")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--days", type=int, default=3, help="how many days to pull (default 3)")
    which.add_argument("--first", type=date, metavar="DATE", help="the first day to pull")
    which.add_argument("--accessions", type=Path, metavar="FILE", help="pull these, one a line")
    parser.add_argument("--last", type=date, metavar="DATE", help="the last day (default today)")
    parser.add_argument(
        "--move-to", type=address, metavar="HOST:PORT", help="listen there, and pull by C-MOVE"
    )
    parser.add_argument(
        "--keep-days", type=float, default=2, help="delete pulled images after this (default 2)"
    )
    parser.add_argument("--model", type=Path, help="default $MMRNET_MODEL")
    parser.add_argument("--out", type=Path, required=True, help="for results and pulled images")
    parser.add_argument("--send-to", metavar="AET@HOST:PORT|URL")
    shared = parser.add_argument_group("as for mmrnet batch")
    shared.add_argument("--ae-title", help="default $MMRNET_AE_TITLE or MMRNET")
    shared.add_argument("--eligible", action="append", metavar="RULE")
    shared.add_argument("--hold-hours", type=float, default=defaults.HOLD_HOURS, metavar="HOURS")
    shared.add_argument("--ask-archive", action=argparse.BooleanOptionalAction, default=True)
    shared.add_argument("--resend", action="store_true")
    shared.add_argument("--retry", action="store_true")
    shared.add_argument(
        "--time-limit", type=float, default=defaults.TIME_LIMIT_S, metavar="SECONDS"
    )
    return parser


def fetch(options: argparse.Namespace, folder: Path) -> bool:
    """Tell whether everything came. If not, what is here is still worth scoring and sending."""
    source = parse_destination(options.pull_from, calling_ae=options.ae_title)
    last = options.last or datetime.date.today()
    dates, accessions = (options.first or last - datetime.timedelta(options.days - 1), last), None
    if options.accessions:
        dates, accessions = None, options.accessions.read_text("utf-8-sig").splitlines()
    try:
        pulled = pull(
            source,
            folder,
            dates=dates,
            accessions=accessions,
            move_to=options.move_to,
            audit_folder=options.out,
        )
    except MmrnetError as error:
        log.error("%s", error)
        return False
    return not pulled.failed


def run(options: argparse.Namespace) -> bool:
    # Whatever would stop the scoring comes first, so that no image is pulled in vain.
    model = mmrnet.load_model(options.model)
    send_to = (
        parse_destination(options.send_to, calling_ae=options.ae_title) if options.send_to else None
    )
    Eligibility(options.eligible or ())
    folder = options.out / "pulled"
    for _ in range(2):
        all_came = fetch(options, folder) if options.pull_from else True
        done = mmrnet.batch(
            options.root or pulled_root(folder),
            model,
            options.out,
            send_to=send_to,
            eligible=options.eligible,
            hold_hours=options.hold_hours,
            ask_archive=options.ask_archive,
            resend=options.resend,
            retry=options.retry,
            time_limit_s=options.time_limit,
            settle_s=defaults.SETTLE_S if options.root else 0,  # A pulled study appears whole.
        )
        if not (options.pull_from and done.wanting):
            break
        pull_again(folder, done.wanting)  # They became eligible after their images were deleted.
    log.info("Scored %d studies; %d results are undelivered.", done.scored, done.unsent)
    if options.pull_from and not done.status.waiting:
        discard_pulled(folder, keep_days=options.keep_days, but=done.held)
    return all_came and not done.unsent


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("mmrnet").setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    parser = arguments()
    try:
        sys.exit(0 if run(parse_with_config(parser)) else 1)
    except ValueError as error:
        parser.error(str(error))
    except (MmrnetError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Stopped. The next run goes on from here.")
