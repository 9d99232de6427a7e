"""A small archive on 127.0.0.1 with the habits of real ones, over DIMSE or DICOMweb."""

import io
import json
import socket
import threading
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

from dicom_writer import encode
from pydicom import Dataset, dcmread, uid
from pynetdicom import AE, build_context, evt
from pynetdicom.sop_class import StudyRootQueryRetrieveInformationModelFind as Find
from pynetdicom.sop_class import StudyRootQueryRetrieveInformationModelGet as Get
from pynetdicom.sop_class import StudyRootQueryRetrieveInformationModelMove as Move

from mmrnet.pacs.peers import parse_destination

UIDS = {"STUDY": "StudyInstanceUID", "SERIES": "SeriesInstanceUID", "IMAGE": "SOPInstanceUID"}
LEVELS = {"studies": "STUDY", "series": "SERIES", "instances": "IMAGE"}


@dataclass
class Archive:
    """Holds `images`, which a test may change while it runs."""

    images: list
    limit: int | None = None  # It cuts each list here, before paging, and does not say so.
    ignores: tuple = ()  # Keys on which it does not match.
    refuses: tuple = ()  # Keys and levels for which it refuses the query.
    omits: tuple = ()  # Keys that it does not return.
    is_busy: bool = False
    listed_as: dict = field(default_factory=dict)  # Its database, where the files differ.
    arriving: list = field(default_factory=list)  # Images that it gains during a retrieval.
    withheld: int = 0  # How many images of a series it leaves out of a retrieval.
    moves_to: tuple = ()  # The host and port to which it moves images, as STORE.

    def find(self, level, keys):
        """Return the matches, or None to refuse."""
        filters = {key: value for key, value in keys.items() if value}
        if {level, *filters} & set(self.refuses):
            return None
        groups = defaultdict(list)
        for image in self.images:
            groups[image[UIDS[level]].value].append(image)
        matches = []
        for group in groups.values():
            facts = {one.keyword: one.value for one in group[0]} | self.listed_as
            facts |= {"ModalitiesInStudy": "CT", "NumberOfSeriesRelatedInstances": len(group)}
            if all(
                key in self.ignores or _matches(key, str(facts.get(key) or ""), value)
                for key, value in filters.items()
            ):
                matches.append(Dataset())
                matches[-1].update({key: facts.get(key) for key in keys if key not in self.omits})
        return matches[: self.limit]

    def retrieve(self, series_uid):
        images = [one for one in self.images if one.SeriesInstanceUID == series_uid]
        self.images, self.arriving = self.images + self.arriving, []
        return images[self.withheld :]

    @contextmanager
    def dimse(self):
        def on_find(event):
            keys = {one.keyword: str(one.value or "") for one in event.identifier}
            matches = self.find(keys.pop("QueryRetrieveLevel"), keys)
            if self.is_busy or matches is None:
                yield 0xA700 if self.is_busy else 0xA900, None
            else:
                yield from ((0xFF00, match) for match in matches)

        def on_get(event):
            images = self.retrieve(event.identifier.SeriesInstanceUID)
            yield len(images)
            yield from ((0xFF00, dcmread(io.BytesIO(encode(image)))) for image in images)

        def on_move(event):
            yield *self.moves_to, {"contexts": [build_context(uid.CTImageStorage)]}
            yield from on_get(event)

        entity = AE("STORE")  # It answers to any title.
        entity.supported_contexts = [build_context(one) for one in (Find, Get, Move)]
        entity.add_supported_context(uid.CTImageStorage, scu_role=False, scp_role=True)
        handlers = [
            (evt.EVT_C_FIND, on_find),
            (evt.EVT_C_GET, on_get),
            (evt.EVT_C_MOVE, on_move),
            (evt.EVT_CONN_OPEN, _tune),
        ]
        server = entity.start_server(("127.0.0.1", 0), block=False, evt_handlers=handlers)
        try:
            yield parse_destination(f"ARCHIVE@127.0.0.1:{server.server_address[1]}")
        finally:
            entity.shutdown()

    @contextmanager
    def web(self):
        archive = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                status, kind, body = archive._answer(urlsplit(self.path))
                self.send_response(status)
                self.send_header("Content-Type", kind)
                self.send_header("Content-Length", len(body))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        with HTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            try:
                yield parse_destination(f"http://127.0.0.1:{server.server_port}")
            finally:
                server.shutdown()

    def _answer(self, url):
        parts, query = url.path.strip("/").split("/"), parse_qsl(url.query)
        if parts[-1] not in LEVELS:
            start = b"--part\r\nContent-Type: application/dicom\r\n\r\n"
            body = b"".join(start + encode(one) + b"\r\n" for one in self.retrieve(parts[-1]))
            kind = 'multipart/related; type="application/dicom"; boundary=part'
            return 200, kind, body + b"--part--"
        keys = {value: "" for key, value in query if key == "includefield"}
        keys |= dict(query) | dict(zip(UIDS.values(), parts[1::2], strict=False))
        keys.pop("includefield", None)
        offset, limit = int(keys.pop("offset")), int(keys.pop("limit"))
        matches = self.find(LEVELS[parts[-1]], keys)
        if self.is_busy or matches is None:
            return 503 if self.is_busy else 400, "text/plain", b""
        if not matches and len(parts) > 1:
            return 404, "text/plain", b""
        page = [one.to_json_dict() for one in matches[offset : offset + limit]]
        return 200, "application/dicom+json", json.dumps(page).encode()


def _matches(key, value, wanted):
    if key in ("StudyDate", "StudyTime"):
        first, _, last = wanted.partition("-")
        return first <= value <= last
    return fnmatchcase(value, wanted)


def _tune(event):
    event.assoc.dul.socket.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
