import json
import os
import socket
import subprocess
import time
from pathlib import Path

import pytest
import requests
from cohorts import CHEAP, write_cohort

import mmrnet

DICOMWEB_PLUGIN = Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")


def _free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [one.getsockname()[1] for one in sockets]
    for one in sockets:
        one.close()
    return ports


class Orthanc:
    """A PACS that knows one node, MMRNET at `node_port`, and keeps its data when stopped."""

    def __init__(self, executable, folder):
        self.executable, self.folder, self.process = executable, folder, None
        self.http_port, self.dicom_port, self.node_port = _free_ports(3)
        self.address = f"ORTHANC@127.0.0.1:{self.dicom_port}"
        self.url = f"http://127.0.0.1:{self.http_port}/dicom-web"
        self.session = requests.Session()
        self.session.trust_env = False

    def start(self, **settings):
        """Start it, or start it again with other settings."""
        self.stop()
        config = {
            "StorageDirectory": str(self.folder),
            "IndexDirectory": str(self.folder),
            "SyncStorageArea": False,
            "HttpPort": self.http_port,
            "RemoteAccessAllowed": False,
            "AuthenticationEnabled": False,
            "DicomAet": "ORTHANC",
            "DicomPort": self.dicom_port,
            "DicomCheckCalledAet": True,
            "DicomAlwaysAllowEcho": False,
            "DicomAlwaysAllowStore": False,
            "DicomCheckModalityHost": True,
            "DicomModalities": {"mmrnet": ["MMRNET", "127.0.0.1", self.node_port]},
            "Plugins": [str(DICOMWEB_PLUGIN)],
            "DicomWeb": {"Enable": True, "Root": "/dicom-web/"},
        }
        file = self.folder / "orthanc.json"
        file.write_text(json.dumps(config | settings))
        with (self.folder / "orthanc.log").open("a") as log:
            self.process = subprocess.Popen(
                [self.executable, file],
                stdout=log,
                stderr=log,
                env=os.environ | {"TCP_NODELAY": "1"},
            )
        for _ in range(600):
            if self.process.poll() is not None:
                break
            try:
                self.session.get(f"http://127.0.0.1:{self.http_port}/system", timeout=10)
            except requests.ConnectionError:
                time.sleep(0.05)
            else:
                return
        self.stop()
        pytest.fail(f"Orthanc did not start:\n{(self.folder / 'orthanc.log').read_text()}")

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None

    def call(self, method, path, **options):
        """Use its REST API."""
        url = f"http://127.0.0.1:{self.http_port}{path}"
        reply = self.session.request(method, url, timeout=120, **options)
        reply.raise_for_status()
        return reply.json()

    def store(self, files):
        for file in files:
            self.call("POST", "/instances", data=Path(file).read_bytes())

    def instances(self, **query):
        """Return the tags of each instance that matches, such as `Modality="SR"`."""
        found = self.call("POST", "/tools/find", json={"Level": "Instance", "Query": query})
        return [self.call("GET", f"/instances/{one}/simplified-tags") for one in found]

    def push(self):
        """Send every study to the node by C-STORE."""
        self.call("POST", "/modalities/mmrnet/store", json=self.call("GET", "/studies"))


@pytest.fixture
def orthanc(program, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("PATH", "/usr/sbin", prepend=os.pathsep)
    executable = program("Orthanc")
    if not DICOMWEB_PLUGIN.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("orthanc-dicomweb is not installed")
    server = Orthanc(executable, tmp_path_factory.mktemp("orthanc"))
    server.start()
    yield server
    server.stop()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A cheap dMMR/pMMR model for volumes like those of `cohorts.volume`."""
    folder = tmp_path_factory.mktemp("model")
    write_cohort(folder)
    mmrnet.train(folder / "cohort.csv", folder / "run", recipe="ct-quick", settings=CHEAP)
    return folder / "run" / "model"
