import io
import resource
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from cohorts import command
from dicom_writer import LOSSLESS_SYNTAXES, encode, make_slices, noise_volume
from nodes import LOOPBACK, Node, Pacs, association, push, study, until
from pydicom import config, dcmread
from pynetdicom.sop_class import Verification

import mmrnet

NEVER = ("--quiet-time", 3600)


@pytest.fixture
def pacs():
    server = Pacs()
    yield server
    server.stop()


@pytest.fixture(scope="module")
def node(tmp_path_factory, model_folder):
    """A node that only receives, and can write no file above 200 kB."""
    folder = tmp_path_factory.mktemp("node")
    options = (*NEVER, "--allow", "SCANNER@127.0.0.1", "--allow", "FAR@127.0.0.2")
    with Node(model_folder, folder / "spool", folder / "log", *options) as node:
        resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (200_000, 200_000))
        yield node


def stored(node):
    return set((node.spool / "incoming").glob("*/*"))


def echoes(port, **options):
    with association(port, [(Verification,)], **options) as link:
        return link.is_established and link.send_c_echo().get("Status") == 0


@pytest.mark.parametrize("syntax", LOSSLESS_SYNTAXES)
def test_an_image_is_kept_in_the_syntax_it_came_in(node, syntax):
    image, before = dcmread(io.BytesIO(encode(study("syntax", 1)[0], syntax))), stored(node)
    assert push(node.port, [image]) == [0]
    [kept] = map(dcmread, stored(node) - before)
    assert (kept.file_meta.TransferSyntaxUID, kept.PixelData) == (syntax, image.PixelData)


def test_no_uid_becomes_a_path(node):
    before = stored(node)
    with config.disable_value_validation():
        image = study("odd", 1, StudyInstanceUID="../../study", SOPInstanceUID="../../image")
        assert push(node.port, image + study("bare", 1, StudyInstanceUID=None)) == [0, 0xC000]
    assert len(stored(node) - before) == 1
    assert {path.name for path in node.spool.parent.iterdir()} == {"spool", "log"}


def test_an_image_that_does_not_fit_is_answered_out_of_resources(node):
    before = stored(node)
    large = make_slices(noise_volume((512, 512, 1)))
    assert push(node.port, large + study("fits", 1)) == [0xA700, 0]
    assert len(stored(node) - before) == 1
    assert list((node.spool / "drafts").iterdir()) == []


def test_only_allowed_callers_get_in(node):
    answers = {title: echoes(node.port, title=title) for title in ("SCANNER", "FAR", "OTHER")}
    assert answers == {"SCANNER": True, "FAR": False, "OTHER": False}


def test_another_address_needs_allowed_callers(tmp_path):
    # With no model to load, nothing could listen even if the check failed.
    with pytest.raises(ValueError, match="--allow"):
        mmrnet.serve(tmp_path / "no-model", tmp_path, host="0.0.0.0")


def test_eight_senders_lose_nothing_beside_idle_peers(node):
    before = stored(node)
    with ExitStack() as stack, ThreadPoolExecutor(8) as pool:
        idle = [socket.create_connection((LOOPBACK, node.port)) for _ in range(150)]
        for connection in idle:
            stack.enter_context(connection)
        idle[0].sendall(b"\x01\x00\x00\x00\x01")  # The start of a request.
        statuses = pool.map(lambda n: push(node.port, study(f"many{n}", 3)), range(16))
        assert list(statuses) == [[0, 0, 0]] * 16
    assert until(lambda: echoes(node.port), 10)
    assert len(stored(node) - before) == 48
    assert mmrnet.status(node.spool).waiting >= 16


def test_a_spool_has_one_node(node, model_folder):
    run = command("serve", "--model", model_folder, "--spool", node.spool, "--port", 0, timeout=60)
    assert (run.returncode, "Another mmrnet" in run.stderr) == (1, True)


def test_tls_needs_a_client_certificate_and_waits_for_nobody(tmp_path, model_folder, program):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    line = [program("openssl"), *make.split(), "-keyout", key, "-out", certificate]
    subprocess.run(line, check=True, capture_output=True)
    known, unknown = (ssl.create_default_context(cafile=certificate) for _ in range(2))
    known.load_cert_chain(certificate, key)
    options = ("--tls-certificate", certificate, "--tls-key", key, "--tls-ca", certificate, *NEVER)
    with ExitStack() as stack:
        with Node(model_folder, tmp_path / "spool", tmp_path / "log", *options) as node:
            stack.enter_context(socket.create_connection((LOOPBACK, node.port)))
            assert push(node.port, study("tls", 2), tls=known) == [0, 0]
            assert not echoes(node.port, tls=unknown)
            assert not echoes(node.port)
        assert node.process.returncode == 0


def test_a_study_from_arrival_to_deletion(tmp_path, model_folder, pacs):
    spool, images, listed = tmp_path / "spool", study("one", 14), tmp_path / "list.txt"
    listed.write_text("")
    options = ["--quiet-time", 1, "--runtime", "torch", "--send-to", pacs.address]
    options += ["--eligible", f"accessions={listed}"]

    def count(name):
        return getattr(mmrnet.status(spool), name)

    pacs.stop()
    with Node(model_folder, spool, tmp_path / "1.log", *options) as node:
        assert set(push(node.port, images[:12] + study("unlisted"))) == {0}
        until(lambda: count("done") == 2 and not count("waiting"))
        assert count("undelivered") == 0
        listed.write_text("A-one\n")
        until(lambda: count("undelivered") == 1)
        assert set(push(node.port, images[12:])) == {0}
        until(lambda: not count("waiting"))
        node.process.kill()
    assert [p for p in (spool, *spool.rglob("[!.]*")) if p.stat().st_mode & 0o077] == []

    with Node(model_folder, spool, tmp_path / "2.log", *options, "--keep-hours", 0) as node:
        until(lambda: len(stored(node)) == 14)  # Those of the undelivered study are kept.
        pacs.start()
        until(lambda: not stored(node))
        assert (len(pacs.objects), len(pacs.reports("one"))) == (2, 1)  # The first never went.
        assert len(pacs.current()["one"]) == 1

        assert set(push(node.port, list(pacs.objects.values()))) == {0}
        assert not stored(node)
        assert set(push(node.port, study("one", 16))) == {0}  # Another series, alone.
        until(lambda: "its result stands" in node.log.read_text() and not stored(node))
    assert (node.process.returncode, len(pacs.objects)) == (0, 2)
    assert (count("delivered"), count("refused")) == (1, 0)
    assert (spool / "results.csv").read_text().count(",delivered,") == 1
    logs = "".join(file.read_text() for file in tmp_path.glob("*.log"))
    assert not any(text in logs for text in ("Erin", "19570203", "Traceback"))


def test_a_real_study_pushed_by_orthanc_gets_its_results_there(
    tmp_path, model_folder, orthanc, real_data
):
    files = sorted((real_data / "ct" / "crlm1004-abdomen").iterdir())
    orthanc.store(files)
    options = ["--quiet-time", 2, "--runtime", "torch", "--port", orthanc.node_port]
    options += ["--send-to", orthanc.address, "--eligible", "all"]
    with Node(model_folder, tmp_path / "spool", tmp_path / "log", *options):
        orthanc.push()
        until(lambda: mmrnet.status(tmp_path / "spool").delivered == 1)
    stored = orthanc.instances(StudyInstanceUID=dcmread(files[0]).StudyInstanceUID)
    added = sorted(one["Modality"] for one in stored if one["Modality"] != "CT")
    assert (len(stored), added) == (len(files) + 2, ["OT", "SR"])
