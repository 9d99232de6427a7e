"""How far a batch or a node has got."""

import os
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from mmrnet.pacs.folders import INCOMING, arrivals
from mmrnet.pacs.ledger import Ledger

__all__ = ["Problem", "Status", "status"]


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Why a study is `refused`, `set-aside` or `undelivered`. `key` is its name in the log."""

    key: str
    accession: str
    state: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class Status:
    """Counts of studies, each by its latest result.

    Attributes
    ----------
    waiting
        Still arriving, or in the queue to be scored, perhaps for a second time.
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
        finishes, waiting = ledger.finishes(), ledger.waiting()
        results, deliveries = ledger.results(), ledger.delivery_states()
    arriving = {
        path
        for path, at_ns in arrivals(folder / INCOMING).items()
        if path not in finishes or finishes[path].stamp != str(at_ns)
    }
    problems = []
    for key, state, result in results:
        accession = result["identifiers"].get("accession", "")
        reasons = {state: result["reason"]} if result["status"] == "refused" else {}
        is_sent, error = deliveries.get(key, (True, ""))
        if not is_sent:
            reasons["undelivered"] = error or "It has not been tried yet."
        problems += [
            Problem(key=key, accession=accession, state=state, reason=reason)
            for state, reason in reasons.items()
        ]
    states = Counter(problem.state for problem in problems)
    return Status(
        waiting=len(arriving) + sum(arriving.isdisjoint((path, path.parent)) for path in waiting),
        done=len(results) - states["refused"] - states["set-aside"],
        out_of_domain=sum(state == "out-of-domain" for _, state, _ in results),
        refused=states["refused"],
        set_aside=states["set-aside"],
        delivered=len(deliveries) - states["undelivered"],
        undelivered=states["undelivered"],
        problems=tuple(problems),
    )
