import io
import json
import resource
import socket
import struct
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import pytest
from dicom_writer import save
from nodes import LOOPBACK, association, push, study, until
from pydicom import dcmread, uid
from pynetdicom import AE, build_context, evt
from pynetdicom.dimse_messages import C_STORE_RQ
from pynetdicom.dimse_primitives import C_STORE
from pynetdicom.dsutils import encode
from pynetdicom.pdu import P_DATA_TF

from mmrnet.pacs.receiving import receiver
from mmrnet.pacs.receiving.spool import Spool

CT = [(uid.CTImageStorage, uid.ExplicitVRLittleEndian)]
LISTEN = """
import pathlib, sys
from mmrnet.pacs.receiving import receiver
from mmrnet.pacs.receiving import spool
store = spool.Spool(pathlib.Path(sys.argv[1]))
with receiver.receiving(store, ("127.0.0.1", 0), ae_title="N", callers=[], tls=None) as port:
    print(port, flush=True)
    sys.stdin.read()
"""


class Listener:
    """A node's receiving half, in this process."""

    def __init__(self, folder):
        self.folder, self.stack = folder, ExitStack()

    def start(self):
        self.stack.close()
        self.spool = Spool(self.folder)
        options = {"ae_title": "MMRNET", "callers": [], "tls": None}
        self.port = self.stack.enter_context(
            receiver.receiving(self.spool, (LOOPBACK, 0), **options)
        )

    def study_folder(self, name):
        folders = self.spool.incoming.iterdir()
        return next(one for one in folders if dcmread(next(one.iterdir())).PatientID == name)

    def reason(self, name="one"):
        return self.spool.transfers.unfinished(self.study_folder(name).name)

    @contextmanager
    def sending(self, images, **options):
        with association(self.port, CT, **options) as link:
            for image in images:
                image.ensure_file_meta()
                image.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
                assert link.send_c_store(image).Status == 0
            yield link

    def break_off(self, images, how="abort", **options):
        with self.sending(images, **options) as link:
            if how == "close":
                link.dul.socket.socket.shutdown(socket.SHUT_RDWR)
            elif how == "abort":
                link.abort()
            until(lambda: not link.is_established and not self.spool.transfers.is_any_open(), 20)

    def audit(self):
        return [json.loads(line) for line in (self.folder / "audit.jsonl").read_text().splitlines()]


@pytest.fixture
def node(tmp_path):
    listener = Listener(tmp_path)
    listener.start()
    yield listener
    listener.stack.close()


@contextmanager
def doomed(node):
    """Put a process in the listener's place, kill it after the block, and start again."""
    node.stack.close()
    line = [sys.executable, "-c", LISTEN, node.folder]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            node.port = int(process.stdout.readline())
            yield process
        finally:
            process.kill()
    node.start()


def request(image, pdu_bytes=1000):
    """Return the PDUs of a C-STORE request, as pynetdicom would send them."""
    primitive, message = C_STORE(), C_STORE_RQ()
    primitive.MessageID, primitive.Priority = 7, 0
    primitive.AffectedSOPClassUID = image.SOPClassUID
    primitive.AffectedSOPInstanceUID = image.SOPInstanceUID
    primitive.DataSet = io.BytesIO(encode(image, False, True))
    message.primitive_to_message(primitive)
    return [P_DATA_TF(one).encode() for one in message.encode_msg(1, pdu_bytes)]


def another_series(images):
    series = uid.generate_uid()
    for image in images:
        image.SeriesInstanceUID = series
    return images


def test_a_study_is_unfinished_until_its_association_is_released(node):
    with node.sending(study("one", 2)):
        assert node.reason() == "SCANNER is still sending the study."
    assert node.reason() is None


@pytest.mark.parametrize("start", [0, 2], ids=["everything", "the rest"])
@pytest.mark.parametrize(
    ("how", "words"), [("abort", "aborted"), ("close", "connection"), ("stall", "timed out")]
)
def test_a_break_lasts_until_it_is_made_good(node, monkeypatch, how, words, start):
    images = study("one", 4)
    with monkeypatch.context() as patch:
        patch.setattr(receiver, "IDLE_LIMIT_S", 1)
        node.break_off(images[:2], how)
    node.start()
    assert words in node.reason()
    push(node.port, images[start:])
    assert node.reason() is None
    node.start()
    assert node.reason() is None


def test_another_series_makes_good_a_break_only_after_a_scout(node):
    images, others = study("one", 3), study("two", 2)
    others[0].ImageType = ["ORIGINAL", "PRIMARY", "LOCALIZER"]
    node.break_off(images[:1])
    node.break_off(others[:1])
    push(node.port, another_series(images[2:]) + another_series(others[1:]))
    assert ("aborted" in node.reason(), node.reason("two")) == (True, None)


def test_a_parallel_association_makes_nothing_good(node):
    images = study("one", 4)
    with node.sending(images[:1]) as first:
        with node.sending(images[1:2]) as second:
            second.abort()
        until(lambda: (node.folder / "audit.jsonl").exists() and node.audit())
        images[2].file_meta = images[0].file_meta
        assert first.send_c_store(images[2]).Status == 0
    assert "aborted" in node.reason()


def test_a_sender_may_go_on_before_its_dead_connection_is_noticed(node):
    images = study("one", 2)
    with node.sending(images[:1]) as dead:
        push(node.port, images[1:])
        assert "still sending" in node.reason()
        dead.abort()
    until(lambda: node.reason() is None, 10)


@pytest.mark.parametrize("is_interleaved", [False, True])
def test_the_rest_of_the_last_study_clears_those_that_were_finished(node, is_interleaved):
    one, two = study("one", 2), study("two", 3)
    node.break_off([one[0], two[0], one[1], two[1]] if is_interleaved else one + two[:2])
    assert None not in (node.reason("one"), node.reason("two"))
    push(node.port, two[2:])
    assert (bool(node.reason("one")), node.reason("two")) == (is_interleaved, None)


def test_a_busy_association_lets_go_of_studies_that_it_has_left_behind(node, monkeypatch):
    now, [later] = time.time, study("two", 1)
    with node.sending(images := study("one", 1)) as link:
        monkeypatch.setattr(time, "time", lambda: now() + 61)
        link.network_timeout = None
        later.file_meta = images[0].file_meta
        link.send_c_store(later)
        assert (node.reason("one"), bool(node.reason("two"))) == (None, True)


@pytest.mark.parametrize("how", ["abort", "close"])
def test_a_sender_that_never_releases_is_believed_in_time(node, monkeypatch, how):
    now = time.time
    push(node.port, study("first", 1), title="TIDY")
    for number in range(3):
        node.break_off(study(f"rude{number}", 1), how)
        node.break_off(study(f"tidy{number}", 1), how, title="TIDY")
    assert node.reason("rude0")  # So far it could be one outage.
    monkeypatch.setattr(time, "time", lambda: now() + 601)
    node.start()
    node.break_off(study("one", 1), how)
    assert (node.reason("rude0"), node.reason(), bool(node.reason("tidy2"))) == (None, None, True)


def test_an_image_that_was_cut_must_come_itself(node):
    images = study("one", 3)
    push(node.port, images[:1])
    with node.sending([]) as link:
        link.dul.socket.socket.sendall(b"".join(request(images[1]))[:-500])
        link.dul.socket.socket.shutdown(socket.SHUT_WR)
        until(lambda: not link.is_established, 10)
    push(node.port, images[2:])
    assert "1 of the study's images broke off" in node.reason()
    assert len(list(node.study_folder("one").iterdir())) == 2
    push(node.port, images[1:2])
    assert node.reason() is None


@pytest.mark.parametrize("place", [0, 1, 2])
def test_an_unreadable_image_is_missing_from_the_study_around_it(node, place):
    images = study("one", 3)
    study_uid, images[place].StudyInstanceUID = images[place].StudyInstanceUID, ""
    stranger = study("two", 1, StudyInstanceUID=None)
    assert push(node.port, images + stranger).count(0xC000) == 2
    node.start()
    assert "1 of the study's images could not be read" in node.reason()
    images[place].StudyInstanceUID = study_uid
    push(node.port, [images[place]])
    assert node.reason() is None


@pytest.mark.parametrize(("room_bytes", "words"), [(4000, "full disk"), (0, "broke off")])
def test_a_refusal_is_remembered_even_if_not_a_byte_can_be_written(node, room_bytes, words):
    images = study("one", 2)
    push(node.port, images[:1])
    with doomed(node) as process:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (room_bytes, room_bytes))
        assert push(node.port, images[1:]) == [0xA700]
    assert words in node.reason()
    push(node.port, images[1:])
    assert node.reason() is None


def test_a_kill_leaves_a_mark_that_goes_with_the_images(node):
    with ExitStack() as stack, doomed(node):
        push(node.port, study("whole", 1))
        stack.enter_context(node.sending(study("one", 2)))
    assert ("node stopped" in node.reason(), node.reason("whole")) == (True, None)
    assert [line["ending"] for line in node.audit()] == ["released", "interrupted"]
    folder = node.study_folder("one")
    assert node.spool.delete(folder, folder.stat().st_mtime_ns)
    node.start()
    assert node.spool.transfers.unfinished(folder.name) is None


def test_a_stop_waits_for_an_idle_orthanc_to_release(node, orthanc, tmp_path_factory):
    peers = {"mmrnet": ["MMRNET", LOOPBACK, node.port]}
    orthanc.start(DicomModalities=peers)
    orthanc.store(save(study("one", 3), tmp_path_factory.mktemp("study")))
    orthanc.push()
    node.start()
    assert node.reason() is None
    assert [(line["caller"], line["stored"]) for line in node.audit()] == [("ORTHANC", 3)]


def test_the_audit_log_has_a_line_for_each_association_and_study(node):
    one, two = study("one", 2), study("two", 1)
    push(node.port, one + two)
    fields = ("event", "caller", "address", "patient_id", "study_uid", "stored", "refused")
    assert [tuple(map(line.get, fields)) for line in node.audit()] == [
        ("received", "SCANNER", LOOPBACK, "one", one[0].StudyInstanceUID, 2, 0),
        ("received", "SCANNER", LOOPBACK, "two", two[0].StudyInstanceUID, 1, 0),
    ]
    assert str(one[0].PatientName) not in (node.folder / "audit.jsonl").read_text()


def test_a_reply_keeps_to_the_callers_longest_pdu(node):
    [image], pdus = study("one", 1), []
    image.ensure_file_meta()
    image.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    handlers = [(evt.EVT_PDU_RECV, lambda event: pdus.append(event.pdu))]
    contexts = [build_context(*CT[0])]
    link = AE().associate(LOOPBACK, node.port, contexts, max_pdu=64, evt_handlers=handlers)
    status = link.send_c_store(image).Status
    link.release()
    assert (status, max(one.pdu_length for one in pdus if isinstance(one, P_DATA_TF))) == (0, 64)


def test_small_fragments_may_share_one_pdu(node):
    [image] = study("one", 1)
    fragments = b"".join(pdu[6:] for pdu in request(image, pdu_bytes=40))
    with node.sending([]) as link:
        link.dul.socket.socket.sendall(struct.pack(">BxL", 4, len(fragments)) + fragments)
        [file] = until(lambda: list(node.spool.incoming.glob("*/*")), 10)
    kept = dcmread(file)
    assert (kept, kept.file_meta.MediaStorageSOPInstanceUID) == (image, image.SOPInstanceUID)


@pytest.mark.parametrize(
    "message",
    [b"\x09\0\0\0\0\0", b"\4\0\0\0\0\6\0\0\0\x09\1\3", b"\4\0\0\0\0\x08\0\0\0\4\1\2ab"],
    ids=["unknown PDU", "fragment too long", "data without a command"],
)
def test_a_malformed_message_aborts_only_its_association(node, message):
    with node.sending(study("one", 1)) as link:
        link.dul.socket.socket.sendall(message)
        until(lambda: link.is_aborted, 10)
    assert "broke off" in node.reason()
    assert push(node.port, study("two", 1)) == [0]
