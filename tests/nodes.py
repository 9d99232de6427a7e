"""A small PACS, a running `mmrnet serve`, and studies to pass between them, all on 127.0.0.1."""

import re
import socket
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import contextmanager

from dicom_writer import abdomen, make_slices
from pydicom import Dataset, uid
from pynetdicom import AE, build_context, evt

import mmrnet
from mmrnet.model.folder import write_model
from mmrnet.pacs.peers import protect_replies

LOOPBACK = "127.0.0.1"
STUDY_ROOT_FIND = "1.2.840.10008.5.1.4.1.2.2.1"


def study(name, slices=12, phase="portal venous", **tags):
    """Return the data sets of a small abdomen, whose patient id is `name`."""
    hu, affine = abdomen(phase, slices=slices, seed=sum(name.encode()))
    return make_slices(hu, affine, **{"PatientID": name, "AccessionNumber": f"A-{name}"} | tags)


def venous_model(folder, target):
    """Copy a model, as one that chooses and needs the portal venous phase."""
    model = mmrnet.load_model(folder)
    recipe = model.recipe.model_dump(mode="json")
    recipe["ct"]["selection"]["phase"] = "portal venous"
    manifest = model.manifest.model_copy(update={"recipe": recipe})
    write_model(manifest, model.folder.glob("*.safetensors"), target)
    return target


def until(condition, limit_s=120):
    deadline = time.monotonic() + limit_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still not so after {limit_s} s")
        time.sleep(0.05)
    return value


class Pacs:
    """Keeps what it is sent. While `status` is not 0 it says that it failed, and still keeps it.

    Given `images`, a list that may grow, it also answers queries about their series.
    """

    def __init__(self, images=None, more_classes=()):
        self.images, self.more_classes = images, more_classes
        self.port, self.status, self.objects, self.server = 0, 0, {}, None
        self.start()
        self.address = f"PACS@{LOOPBACK}:{self.port}"

    def start(self):
        entity = AE("PACS")
        classes = (uid.ComprehensiveSRStorage, uid.SecondaryCaptureImageStorage)
        classes += (uid.KeyObjectSelectionDocumentStorage, *self.more_classes)
        classes += () if self.images is None else (STUDY_ROOT_FIND,)
        entity.supported_contexts = [build_context(one) for one in classes]
        handlers = [(evt.EVT_C_STORE, self._store), (evt.EVT_C_FIND, self._find)]
        self.server = entity.start_server((LOOPBACK, self.port), False, evt_handlers=handlers)
        self.port = self.server.server_address[1]

    def stop(self):
        if self.server:
            self.server.ae.shutdown()
            self.server = None

    def _store(self, event):
        self.objects[event.dataset.SOPInstanceUID] = event.dataset
        return self.status

    def _find(self, event):
        series = defaultdict(list)
        for image in list(self.images):
            if image.StudyInstanceUID == event.identifier.StudyInstanceUID:
                series[image.SeriesInstanceUID].append(image)
        for own in series.values():
            match = Dataset()
            for element in event.identifier:
                setattr(match, element.keyword, own[0].get(element.keyword, element.value))
            match.NumberOfSeriesRelatedInstances = len(own)
            yield 0xFF00, match

    def reports(self, patient_id=None):
        reports = [one for one in list(self.objects.values()) if one.Modality == "SR"]
        return [one for one in reports if patient_id in (None, one.PatientID)]

    def current(self):
        """Return, for each patient id, the results that no report names as its predecessor."""
        replaced = {
            instance.ReferencedSOPInstanceUID
            for report in self.reports()
            for item in report.get("PredecessorDocumentsSequence", ())
            for series in item.ReferencedSeriesSequence
            for instance in series.ReferencedSOPSequence
        }
        reports = defaultdict(list)
        for report in self.reports():
            if (
                report.SOPInstanceUID not in replaced
                and "WITHDRAWN" not in report.SeriesDescription
            ):
                reports[report.PatientID].append(report)
        return dict(reports)


@contextmanager
def association(port, contexts, *, title="SCANNER", tls=None, timeout_s=30):
    entity = AE(title)
    entity.acse_timeout = entity.dimse_timeout = entity.connection_timeout = timeout_s

    def send_at_once(event):
        event.assoc.dul.socket.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    link = entity.associate(
        LOOPBACK,
        port,
        [build_context(*context) for context in contexts],
        tls_args=tls and (tls, LOOPBACK),
        evt_handlers=[(evt.EVT_CONN_OPEN, send_at_once)],
    )
    protect_replies(link)
    try:
        yield link
    finally:
        link.release()


def push(port, datasets, **options):
    """Send data sets by C-STORE, and return each one's status: None if there was no answer."""
    for dataset in datasets:
        dataset.ensure_file_meta()
        dataset.file_meta.setdefault("TransferSyntaxUID", uid.ExplicitVRLittleEndian)
    contexts = {(one.SOPClassUID, one.file_meta.TransferSyntaxUID) for one in datasets}
    statuses = []
    with association(port, contexts, **options) as link:
        for dataset in datasets:
            try:
                statuses.append(link.send_c_store(dataset).get("Status"))
            except RuntimeError:  # The association has ended.
                statuses.append(None)
    return statuses


class Node:
    """`mmrnet serve` on a free port, with its log in the file `log`."""

    def __init__(self, model, spool, log, *options, **popen):
        self.spool, self.log = spool, log
        line = ["-m", "mmrnet", "serve", "--model", model, "--spool", spool, *options]
        line += [] if "--port" in options else ["--port", 0]
        with log.open("w") as stream:
            self.process = subprocess.Popen(
                [sys.executable, *map(str, line)], stderr=stream, **popen
            )
        try:
            self.port = int(until(self._listening)[1])
        except BaseException:
            self.process.kill()
            raise

    def _listening(self):
        if self.process.poll() is not None:
            raise RuntimeError(self.log.read_text())
        return re.search(r"Listening as .*:(\d+) with", self.log.read_text())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
