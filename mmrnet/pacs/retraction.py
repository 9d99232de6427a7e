"""Withdraw results from a PACS: one study's, or all of one model's."""

import os
import threading
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from mmrnet.errors import RunError
from mmrnet.inference.predictor import Predictor
from mmrnet.pacs import audit
from mmrnet.pacs.eligibility import Eligibility
from mmrnet.pacs.folders import locked
from mmrnet.pacs.ledger.results_table import write_results
from mmrnet.pacs.ledger.schema import FORMAT_VERSION, checked, version_of
from mmrnet.pacs.ledger.studies import Ledger
from mmrnet.pacs.peers import Destination, parse_destination
from mmrnet.pacs.results.delivery import DESTINATION, DeliveryQueue
from mmrnet.pacs.results.outbox import Outbox


@dataclass(frozen=True, kw_only=True)
class Retraction:
    """What `retract` did.

    Attributes
    ----------
    results
        How many studies it applies to, whether or not the PACS had their results.
    unsent
        How many studies' withdrawals the PACS has yet to accept.
    is_running
        Whether a node or a batch is at work in the folder, and so will send them.
    """

    results: int
    unsent: int
    is_running: bool


def retract(
    folder: str | os.PathLike[str],
    *,
    study: str | None = None,
    model: str | os.PathLike[str] | None = None,
    send_to: str | Destination | None = None,
) -> Retraction:
    """Withdraw results for good. No later run sends a result for that study, or from that model.

    Parameters
    ----------
    folder
        The `out` of a batch or the `spool` of a node, which may be running.
    study
        An accession number, a study UID, or a study's key in the log.
    model
        A model's id, or its folder.
    send_to
        Where to send the withdrawals if nothing is running. By default, where results last went.

    Raises
    ------
    RunError
        If the ledger knows no such study or model, or several patients have that accession number.
    """
    if bool(study) == bool(model):
        raise ValueError("give either a study or a model")
    folder = Path(os.path.abspath(folder))  # noqa: PTH100
    destination = parse_destination(send_to) if isinstance(send_to, str) else send_to
    with closing(checked(folder)) as db:
        is_old = version_of(db) < FORMAT_VERSION
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(folder, wait_s=0))
            is_running = False
        except RunError:
            if is_old:  # The earlier mmrnet at work there knows nothing of withdrawals.
                raise
            is_running = True
        ledger = stack.enter_context(closing(Ledger(folder, create=not is_running)))
        if study:
            keys = _studies_named(ledger, study.strip())
            for key in keys:
                ledger.retract_study(key)
            audit.record(folder, "retracted", studies=sorted(keys))
        else:
            keys = ledger.retract_model(name := _model_named(ledger, os.fspath(model or "")))
            audit.record(folder, "retracted", model=name)
        if not is_running:
            if not destination and (last := ledger.setting(DESTINATION)):
                destination = parse_destination(last["peer"], calling_ae=last["calling_ae"])
            outbox = Outbox(folder, ledger)
            if destination:  # With no study eligible, only withdrawals are sent.
                sender = DeliveryQueue(outbox, destination, Eligibility(), threading.Event())
                stack.enter_context(closing(sender)).drain()
            write_results(folder, ledger, None)
        unsent = {one.study for one in ledger.undelivered() if one.grounds} & keys
    return Retraction(results=len(keys), unsent=len(unsent), is_running=is_running)


def _studies_named(ledger: Ledger, name: str) -> set[str]:
    keys, patients = set(), set()
    for study in ledger.studies():
        whose = [one.result["identifiers"] for one in ledger.entries_of(study.key)]
        names = {study.key, study.uid, study.order.accession if study.order else ""}
        names |= {one.get("accession", "") for one in whose}
        if name and name in names and not ledger.is_misfiled(study.key):
            keys.add(study.key)
            patients |= {one.get("patient_id") for one in whose}
    if not keys:
        raise RunError(
            f"The ledger has no study {name!r}. Give an accession, study_uid or key of results.csv."
        )
    if len(patients) > 1:
        raise RunError(
            f"{name!r} names studies of {len(patients)} patients. Give the key of the one that "
            f"you mean, from results.csv: {', '.join(sorted(keys))}."
        )
    return keys


def _model_named(ledger: Ledger, name: str) -> str:
    known = ledger.models()
    if name not in known and Path(name).is_dir():
        name = Predictor.load(name).id
    if name not in known:
        raise RunError(
            f"The ledger has no results of model {name!r}. It has: {', '.join(sorted(known))}."
        )
    return name
