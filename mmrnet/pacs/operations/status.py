"""How far a batch or a node has got."""

import os
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from mmrnet.pacs.folders import INCOMING, arrivals
from mmrnet.pacs.ledger.studies import Ledger


@dataclass(frozen=True)
class Problem:
    """Why a study is `held`, `refused`, `set-aside` or `undelivered`.

    `key` is its name in the log. `reason_code` is its result's, and None if it is undelivered.
    """

    key: str
    accession: str
    state: str
    reason: str
    reason_code: str | None = None


@dataclass(frozen=True, kw_only=True)
class Status:
    """Counts of studies, each by its latest result.

    Attributes
    ----------
    waiting
        Still arriving, or in the queue to be scored, perhaps for a second time.
    held
        Not scored, because part of them seems still to come. An earlier result may stand meanwhile.
    retracted
        Their result was withdrawn by `retract`.
    done
        With an answer, `out-of-domain` included.
    out_of_domain
        Those of `done` that the model declined.
    set_aside
        They crashed or hung the scoring process.
    delivered, undelivered
        With a result for the PACS, which it has accepted or has yet to.
    """

    waiting: int
    held: int
    retracted: int
    done: int
    out_of_domain: int
    refused: int
    set_aside: int
    delivered: int
    undelivered: int
    problems: tuple[Problem, ...]


def status(folder: str | os.PathLike[str]) -> Status:
    """Sum up the `out` of a batch or the `spool` of a node, which may be running.

    Raises
    ------
    RunError
        If the folder has no ledger, or one of a newer format.
    """
    folder = Path(os.path.abspath(folder))  # noqa: PTH100
    with closing(Ledger(folder, create=False)) as ledger:
        # In the order that a study moves, so that one under way is never in none of them.
        coming, waiting, holds = set(arriving(folder, ledger)), ledger.waiting(), ledger.holds()
        results = {entry.key: entry.as_shown() for entry in ledger.entries()}
        deliveries = ledger.delivery_states()
    accessions = {key: one["identifiers"].get("accession", "") for key, (_, one) in results.items()}
    problems = [
        Problem(one.study, accessions.get(one.study, ""), "held", one.reason, one.message.code)
        for one in holds
    ]
    for key, (state, result) in results.items():
        if state in ("refused", "set-aside"):
            why = result["reason"], result.get("reason_code")
            problems.append(Problem(key, accessions[key], state, *why))
        is_sent, error = deliveries.get(key, (True, ""))
        if not is_sent:
            error = error or "It has not been tried yet."
            problems.append(Problem(key, accessions[key], "undelivered", error))
    states = Counter(problem.state for problem in problems)
    outcomes = Counter(state for state, _ in results.values())
    return Status(
        waiting=len(coming) + sum(coming.isdisjoint((path, path.parent)) for path in waiting),
        held=len(holds),
        retracted=outcomes["retracted"],
        done=outcomes["ok"] + outcomes["out-of-domain"],
        out_of_domain=outcomes["out-of-domain"],
        refused=states["refused"],
        set_aside=states["set-aside"],
        delivered=len(deliveries) - states["undelivered"],
        undelivered=states["undelivered"],
        problems=tuple(problems),
    )


def arriving(folder: Path, ledger: Ledger) -> dict[Path, float]:
    """Return each study in a spool with images yet to be read, and the time of the last."""
    finished = ledger.finished_folders()
    return {
        path: at_ns / 1e9
        for path, at_ns in arrivals(folder / INCOMING).items()
        if path not in finished or finished[path].stamp != str(at_ns)
    }
