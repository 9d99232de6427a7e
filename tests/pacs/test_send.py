import json
import logging
import socket
import ssl
import subprocess
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from dicom_writer import abdomen, write_series
from pydicom import Dataset, dcmread, uid
from pynetdicom import AE, build_context, evt

from mmrnet.dicom import find_studies
from mmrnet.errors import PeerError
from mmrnet.model.result import Result
from mmrnet.pacs.peers import Tls, parse_destination
from mmrnet.pacs.results.sent import is_rejection_note, read_sent_result
from mmrnet.pacs.results.writing import write_results, write_withdrawal
from mmrnet.pacs.sender import send

BOTH = (uid.ComprehensiveSRStorage, uid.SecondaryCaptureImageStorage)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    write_series(folder, *abdomen(slices=3))
    return find_studies(folder)[0]


@pytest.fixture(scope="module")
def files(study, tmp_path_factory):
    result = Result(path="a", status="ok", probability=0.2, call="pMMR", threshold=0.5, model="m")
    return write_results(result, study, tmp_path_factory.mktemp("results"), positive="dMMR")


@pytest.fixture(scope="module")
def tls(program, tmp_path_factory):
    """One self-signed certificate for 127.0.0.1 serves both sides."""
    folder = tmp_path_factory.mktemp("tls")
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext"
    line = [program("openssl"), *options.split(), "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*line, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(certificate, key)
    return Tls(ca=certificate, certificate=certificate, key=key), context


@contextmanager
def node(status=0x0000, classes=BOTH, context=None):
    """Yield the address of a DICOM node, and the SOP classes that it has been sent."""
    received = []

    def on_store(event):
        received.append(event.request.AffectedSOPClassUID)
        return status.get(received[-1], 0) if isinstance(status, dict) else status

    entity = AE("NODE")
    for sop_class in classes:
        entity.add_supported_context(sop_class, uid.ImplicitVRLittleEndian)
    server = entity.start_server(
        ("127.0.0.1", 0), False, context, evt_handlers=[(evt.EVT_C_STORE, on_store)]
    )
    try:
        yield f"NODE@127.0.0.1:{server.server_address[1]}", received
    finally:
        entity.shutdown()


@contextmanager
def web(status=200, body=b"", headers=(), context=None, later_status=None):
    """Yield the address of a web server with one answer, and the headers of its requests."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(self.headers)
            if "Content-Length" in self.headers:
                self.rfile.read(int(self.headers["Content-Length"]))
            else:
                while size := int(self.rfile.readline(), 16):
                    self.rfile.read(size + 2)
                self.rfile.readline()
            self.send_response(later_status if later_status and received[1:] else status)
            for header in (("Content-Length", len(body)), *dict(headers).items()):
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http{'s' * bool(context)}://127.0.0.1:{server.server_port}/web", received
        finally:
            server.shutdown()


@pytest.mark.parametrize("way", ["address", "url"])
def test_results_join_the_study_and_a_resend_makes_no_duplicate(way, orthanc, study, files):
    destination = parse_destination(getattr(orthanc, way))
    orthanc.store(study.files)
    send(files, destination)
    orthanc.stop()
    with pytest.raises(PeerError, match="Cannot reach"):
        send(files, destination)
    orthanc.start()
    send(files, destination)
    stored = orthanc.instances(StudyInstanceUID=study.study_uid)
    assert sorted(tags["Modality"] for tags in stored) == ["CT", "CT", "CT", "OT", "SR"]
    assert len(orthanc.call("GET", "/patients")) == 1


def test_credentials_come_from_the_environment_and_are_never_shown(
    orthanc, files, monkeypatch, caplog
):
    orthanc.start(AuthenticationEnabled=True, RegisteredUsers={"ct": "opensesame"})
    caplog.set_level(logging.DEBUG)
    destination = parse_destination(orthanc.url)
    with pytest.raises(PeerError, match=r"401.*MMRNET_PACS_TOKEN"):
        send(files, destination)
    monkeypatch.setenv("MMRNET_PACS_USER", "ct")
    monkeypatch.setenv("MMRNET_PACS_PASSWORD", "opensesame")
    send(files, destination)
    assert "opensesame" not in caplog.text + repr(destination)
    orthanc.session.auth = ("ct", "opensesame")
    assert len(orthanc.instances()) == 2


def test_each_status_of_a_node_is_checked(files):
    with node(0xB000) as (address, received):
        send(files, parse_destination(address))
    assert tuple(received) == BOTH
    with node(0xA700) as (address, _), pytest.raises(PeerError, match="0xA700"):
        send(files, parse_destination(address))
    with (
        node(classes=BOTH[1:]) as (address, received),
        pytest.raises(PeerError, match="SR Storage"),
    ):
        send(files, parse_destination(address))
    assert tuple(received) == BOTH[1:]


def test_a_web_reply_that_does_not_confirm_every_file_is_an_error(files):
    receipt = Dataset()
    receipt.FailedSOPSequence = [Dataset()]
    receipt.FailedSOPSequence[0].FailureReason = 0xA700
    failure = json.dumps(receipt.to_json_dict()).encode()
    for status, body, kind, message in [
        (200, failure, "application/dicom+json; charset=utf-8", "refused 1 of 2.*0xA700"),
        (202, b"", "application/dicom+json", "did not confirm"),
        (200, b"<html>Log in</html>", "text/html", "did not confirm"),
        (503, b"", "text/html", "503"),
    ]:
        headers = {"Content-Type": kind}
        with web(status, body, headers) as (url, _), pytest.raises(PeerError, match=message):
            send(files, parse_destination(url))


def receipt_of(files, reasons):
    """Return a STOW-RS reply, in which a file without a failure reason is stored."""
    receipt = Dataset()
    receipt.ReferencedSOPSequence, receipt.FailedSOPSequence = [], []
    for file, reason in zip(files, reasons, strict=True):
        item = Dataset()
        item.ReferencedSOPInstanceUID = dcmread(file).SOPInstanceUID
        if reason:
            item.FailureReason = reason
        (receipt.FailedSOPSequence if reason else receipt.ReferencedSOPSequence).append(item)
    return receipt.to_json().encode(), {"Content-Type": "application/dicom+json"}


def test_an_object_that_is_already_stored_counts_as_delivered(files):
    with node(0x0111) as (address, received):
        send(files, parse_destination(address))
    assert tuple(received) == BOTH
    for status, reasons in [(409, (45070, 45070)), (409, (0x0111, 0x0111)), (202, (45070, None))]:
        with web(status, *receipt_of(files, reasons)) as (url, received):
            send(files, parse_destination(url))
        assert len(received) == 1


def test_any_other_conflict_is_an_error(files):
    for reply, message in [
        (receipt_of(files, (45070, 45071)), "refused 1 of 2.*0xB00F"),
        (receipt_of(files[:1], (45070,)), "did not confirm"),
        ((), "Conflict"),
    ]:
        with web(409, *reply) as (url, _), pytest.raises(PeerError, match=message):
            send(files, parse_destination(url))


def test_a_peer_that_takes_no_rejection_notes_is_warned_of_and_a_busy_one_is_not(
    files, tmp_path, caplog
):
    withdrawal = write_withdrawal(read_sent_result(files), tmp_path, reason="retracted")
    assert sum(is_rejection_note(dcmread(file)) for file in withdrawal) == 1
    note = uid.KeyObjectSelectionDocumentStorage
    for server in (node(), node({note: 0x0122}, (*BOTH, note)), web(later_status=415)):
        caplog.clear()
        with server as (address, received):
            send(withdrawal, parse_destination(address))
        assert received
        assert "does not take rejection notes" in caplog.text
    for server in (node({note: 0xA700}, (*BOTH, note)), web(later_status=503)):
        with server as (address, _), pytest.raises(PeerError, match=r"0xA700|503"):
            send(withdrawal, parse_destination(address))


def test_a_token_file_is_read_at_each_connection(files, tmp_path, monkeypatch):
    token = tmp_path / "token"
    monkeypatch.setenv("MMRNET_PACS_TOKEN_FILE", str(token))
    with web() as (url, received):
        destination = parse_destination(url)
        with pytest.raises(PeerError, match="Cannot read the token file"):
            send(files, destination)
        for text in ("first\n", "second\r\n"):
            token.write_text(text)
            send(files, destination)
        for text in ("", '{"token":\n"opensesame"}'):
            token.write_text(text)
            with pytest.raises(PeerError, match="the token alone") as caught:
                send(files, destination)
            assert "opensesame" not in str(caught.value)
    assert [headers["Authorization"] for headers in received] == ["Bearer first", "Bearer second"]


def test_neither_a_proxy_nor_a_redirect_leads_to_another_server(files, monkeypatch):
    with web() as (other, strayed), web(307, headers={"Location": other}) as (url, received):
        monkeypatch.setenv("http_proxy", other)
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("NO_PROXY", "")
        monkeypatch.setenv("MMRNET_PACS_TOKEN", "abc")
        with pytest.raises(PeerError, match="redirects"):
            send(files, parse_destination(url))
    assert [headers["Authorization"] for headers in received] == ["Bearer abc"]
    assert strayed == []


@pytest.mark.parametrize("server", [node, web])
def test_tls_needs_a_trusted_peer_and_shows_our_certificate(server, files, tls):
    ours, context = tls
    with server(context=context) as (address, received):
        for lacking in (replace(ours, ca=None), Tls(ca=ours.ca)):
            with pytest.raises(PeerError):
                send(files, parse_destination(address, tls=lacking, timeout_s=5))
        assert received == []
        send(files, parse_destination(address, tls=ours))
    assert received


@pytest.mark.parametrize("form", ["PACS@127.0.0.1:{}", "http://127.0.0.1:{}/web"])
def test_a_silent_peer_is_given_up_on(form, files):
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(PeerError, match="reach"):
        send(files, parse_destination(form.format(silent.getsockname()[1]), timeout_s=0.2))


@pytest.mark.parametrize(
    "text",
    [
        "127.0.0.1:104",
        "PACS@127.0.0.1",
        "PACS@127.0.0.1:70000",
        " @127.0.0.1:104",
        "SEVENTEEN_LETTERS@127.0.0.1:104",
        "ftp://127.0.0.1/web",
        "https://user:opensesame@127.0.0.1/web",
        "https://127.0.0.1/web?key=opensesame",
    ],
)
def test_a_bad_destination_is_refused_without_being_quoted(text):
    with pytest.raises(PeerError) as caught:
        parse_destination(text)
    assert "opensesame" not in str(caught.value)


def test_a_reply_is_not_lost_when_pynetdicom_fails_to_pause_its_polling(files):
    report = dcmread(files[0])
    contexts = [build_context(report.SOPClassUID, uid.ImplicitVRLittleEndian)]
    with (
        node() as (address, _),
        replace(parse_destination(address), timeout_s=2).connect(contexts) as link,
    ):
        # The order in which a busy machine may run the two threads.
        link._reactor_checkpoint.wait = lambda: time.sleep(0.02)
        time.sleep(0.05)
        request = link.dimse.send_msg
        link.dimse.send_msg = lambda *message: (request(*message), time.sleep(0.5))
        assert link.send_c_store(report).get("Status") == 0
