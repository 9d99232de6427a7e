"""One node that deletes images at once, beside a PACS that knows only the studies it is given."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import Queue
from types import SimpleNamespace

import pytest
from dicom_writer import save
from nodes import Pacs, association, push, study, until, venous_model
from pydicom import uid

import mmrnet
from mmrnet.errors import RunError
from mmrnet.tables import read_table

ANSWERS = {"ok", "out-of-domain"}
SCOUT = {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"], "SeriesNumber": 1}


@contextmanager
def serving(model, spool, pacs, **options):
    stop, ports = threading.Event(), Queue()
    options |= {"send_to": pacs.address, "eligible": "all", "quiet_s": 0.3, "keep_hours": 0}
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(
            mmrnet.serve, model, spool, port=0, stop=stop, listening=ports.put, **options
        )
        try:
            yield SimpleNamespace(port=ports.get(timeout=60), spool=spool, pacs=pacs)
        finally:
            stop.set()
            run.result()


@pytest.fixture(scope="module")
def model(model_folder, tmp_path_factory):
    folder = venous_model(model_folder, tmp_path_factory.mktemp("venous") / "model")
    return mmrnet.load_model(folder, runtime="torch")


@pytest.fixture(scope="module")
def pacs():
    server = Pacs(images=[])
    yield server
    server.stop()


@pytest.fixture(scope="module")
def node(model, pacs, tmp_path_factory):
    with serving(model, tmp_path_factory.mktemp("spool"), pacs) as node:
        yield node


def settle(node, images=()):
    """Send images, and wait until nothing is left to score or deliver."""
    assert set(push(node.port, images) if images else ()) <= {0}
    until(lambda: not (now := mmrnet.status(node.spool)).waiting and not now.undelivered)


def hold(folder, name):
    held = (one for one in mmrnet.status(folder).problems if one.state == "held")
    return next((one.reason for one in held if one.accession == f"A-{name}"), None)


def scored_images(pacs, name):
    """Return, for each current result of a patient, how many images it cites."""
    return [
        sum(len(series.ReferencedSOPSequence) for series in item.ReferencedSeriesSequence)
        for report in pacs.current().get(name, ())
        for item in report.CurrentRequestedProcedureEvidenceSequence
    ]


def await_deletion(node, images):
    name = images[0].SOPInstanceUID.encode()

    def is_gone():
        try:
            return not any(name in one.read_bytes() for one in node.spool.glob("incoming/*/*"))
        except FileNotFoundError:
            return False

    until(is_gone, 60)


def test_a_series_of_which_the_pacs_has_more_is_held_and_kept(node):
    node.pacs.images += (images := study("half", 14))
    settle(node, images[:8])
    assert "8 of the 14" in hold(node.spool, "half")
    assert not node.pacs.reports("half")
    settle(node, images[8:])
    assert (scored_images(node.pacs, "half"), len(node.pacs.reports("half"))) == ([14], 1)


def test_a_broken_transfer_is_held_until_it_is_taken_up(node):
    images = study("broken", 14)
    push(node.port, images[:1])
    with association(node.port, [(uid.CTImageStorage, uid.ExplicitVRLittleEndian)]) as link:
        for image in images[1:8]:
            image.file_meta = images[0].file_meta
            link.send_c_store(image)
        link.abort()
    until(lambda: "aborted" in (hold(node.spool, "broken") or ""))
    settle(node, images[8:])
    assert scored_images(node.pacs, "broken") == [14]


@pytest.mark.parametrize(("other", "scored"), [("Coronal MPR", [12]), ("Portal venous 1 mm", [])])
def test_a_series_that_the_pacs_confirms_outlives_an_abort(node, other, scored):
    name = f"abort-{len(scored)}"
    venous = study(name, SeriesDescription="Portal venous")
    node.pacs.images += venous + study(name, SeriesDescription=other)
    with association(node.port, [(uid.CTImageStorage, uid.ExplicitVRLittleEndian)]) as link:
        for image in venous:
            image.ensure_file_meta()
            image.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
            link.send_c_store(image)
        link.abort()
    settle(node)
    assert (scored_images(node.pacs, name), bool(hold(node.spool, name))) == (scored, not scored)


def test_the_reason_for_a_hold_speaks_to_an_administrator(node):
    images = study("gap", 14)
    settle(node, images[:5] + images[9:])
    reason = hold(node.spool, "gap")
    assert ("is incomplete" in reason, "gap" in reason) == (True, True)
    assert not any(words in reason for words in ("refused", "Export", "--series", str(node.spool)))


def test_a_scout_and_an_unenhanced_series_wait_for_the_venous_one(node):
    for early in (
        study("early", 1, **SCOUT),
        study("early", 13, "unenhanced", SeriesNumber=2, SeriesDescription="Native"),
        study("early", 13, "arterial", SeriesNumber=3, SeriesDescription="Arterial"),
    ):
        settle(node, early)
        assert "--series" not in hold(node.spool, "early")
    settle(node, study("early", 14, SeriesNumber=4, SeriesDescription="Portal venous"))
    assert (scored_images(node.pacs, "early"), len(node.pacs.reports("early"))) == ([14], 1)


def test_series_that_are_never_routed_are_waited_for_only_if_they_might_be_chosen(node):
    for name, other in {"routed": "Coronal MPR", "rival": "Portal venous 1 mm"}.items():
        venous = study(name, SeriesDescription="Portal venous")
        node.pacs.images += [*venous, *study(name, 1, **SCOUT)]
        node.pacs.images += study(name, SeriesDescription="Arterial")
        node.pacs.images += study(name, SeriesDescription=other)
        settle(node, venous)
    assert scored_images(node.pacs, "routed") == [12]
    assert "1 series" in hold(node.spool, "rival")
    del node.pacs.images[-12:]  # The archive's answer changes, and no image comes.
    assert until(lambda: scored_images(node.pacs, "rival")) == [12]


@pytest.mark.parametrize("name", ["one-series", "two-series"])
def test_late_images_of_a_deleted_scan_withdraw_its_result(node, name):
    images, second = study(name, 24, FrameOfReferenceUID="1.2.3"), uid.generate_uid()
    for image in images[12:] if name == "two-series" else ():
        image.SeriesInstanceUID, image.SeriesNumber = second, 3
    settle(node, images[:12])
    await_deletion(node, images)
    settle(node, images[3:9])  # These it has seen.
    assert scored_images(node.pacs, name) == [12]
    await_deletion(node, images[3:])
    settle(node, images[12:])
    assert scored_images(node.pacs, name) == []
    assert "whole study" in hold(node.spool, name)
    settle(node, images[:12])
    assert scored_images(node.pacs, name) == [24]


def test_a_pacs_that_was_still_receiving_has_the_result_withdrawn(node):
    images = study("growing", 24)
    node.pacs.images += images[:12]
    settle(node, images[:12])
    assert scored_images(node.pacs, "growing") == [12]
    node.pacs.images += images[12:]
    until(lambda: not scored_images(node.pacs, "growing"))


def test_a_result_made_while_the_pacs_was_down_waits_for_its_counts(node):
    part, whole = study("down", 24), study("up")
    node.pacs.images += part + whole
    node.pacs.stop()
    try:
        push(node.port, part[:12] + whole)
        until(lambda: mmrnet.status(node.spool).undelivered == 2)
    finally:
        node.pacs.start()
    until(lambda: hold(node.spool, "down") and scored_images(node.pacs, "up"))
    assert not node.pacs.reports("down")


@pytest.mark.parametrize("name", ["same-uids", "new-uids"])
def test_images_that_come_again_for_another_patient_leave_one_result(node, name):
    images = study(name)
    settle(node, images)
    await_deletion(node, images)
    for image in images:
        image.PatientID = f"right-{name}"
        if name == "new-uids":
            image.SOPInstanceUID = uid.generate_uid()
    settle(node, images)
    assert (scored_images(node.pacs, name), scored_images(node.pacs, f"right-{name}")) == ([], [12])
    kinds = [one.Modality for one in node.pacs.objects.values() if one.PatientID == name]
    assert kinds.count("KO") == 1


def test_a_running_node_retracts_for_good_and_keeps_no_files(node):
    images = study("retracted", 14)
    settle(node, images)
    done = mmrnet.retract(node.spool, study="A-retracted")
    assert (done.results, done.is_running) == (1, True)
    settle(node)
    settle(node, study("retracted", 20, SeriesNumber=3))
    assert (scored_images(node.pacs, "retracted"), len(node.pacs.reports("retracted"))) == ([], 2)
    until(lambda: not any((node.spool / "outbox").iterdir()))
    assert b"Erin" not in (node.spool / "ledger.sqlite").read_bytes()
    events = map(json.loads, (node.spool / "audit.jsonl").read_text().splitlines())
    own = [one["event"] for one in events if one.get("accession") == "A-retracted"]
    assert own == ["delivered", "withdrawn"]
    with pytest.raises(RunError, match="no study 'A-nobody'"):
        mmrnet.retract(node.spool, study="A-nobody")


@pytest.mark.slow
def test_a_node_gives_up_waiting_after_the_stated_time(model, pacs, tmp_path):
    short, venous = study("short", 14), study("enough")
    pacs.images += [*short, *venous, *study("enough")]
    with serving(model, tmp_path, pacs, hold_hours=15 / 3600) as node:
        push(node.port, short[:8] + venous)
        until(lambda: scored_images(pacs, "enough") and mmrnet.status(tmp_path).refused)
    row = read_table(tmp_path / "results.csv").set_index("patient_id").loc["short"]
    assert (row["status"], "8 of the 14" in row["reason"]) == ("refused", True)
    assert not pacs.reports("short")


def test_a_batch_holds_refuses_ignores_a_reformat_and_retracts_a_model(model, pacs, tmp_path):
    root, out = tmp_path / "root", tmp_path / "out"
    cut, whole = study("cut", 14), study("whole")
    pacs.images += cut + whole
    save(cut[:8], root / "cut")
    save(whole, root / "whole")

    def run(**options):
        done = mmrnet.batch(
            root, model, out, send_to=pacs.address, eligible="all", settle_s=0, **options
        )
        return done, read_table(done.results).set_index("patient_id")

    done, table = run()
    assert (done.held, table.loc["cut", "status"]) == ([root / "cut"], "held")
    assert table.loc["cut", "reason_code"] == done.status.problems[0].reason_code == "incomplete"
    assert table.loc["whole", "status"] in ANSWERS

    save(
        study("whole", 4, SeriesNumber=9, ImageType=["DERIVED", "SECONDARY"]), root / "whole" / "b"
    )
    done, table = run(hold_hours=0)
    assert (done.held, table.loc["cut", "status"]) == ([], "refused")
    assert table.loc["cut", "reason_code"] == "incomplete"
    assert (len(pacs.reports("whole")), table.loc["whole", "delivery"]) == (1, "delivered")

    assert mmrnet.retract(out, model=model.id).unsent == 0
    assert scored_images(pacs, "whole") == []
    done, table = run(resend=True)
    assert list(table.loc["whole", ["status", "delivery"]]) == ["retracted", "withdrawn"]
    assert table.loc["whole", "reason_code"] == "retracted"
    assert (done.scored, len(pacs.reports("whole"))) == (0, 2)
