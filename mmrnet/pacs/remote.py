"""Ask a PACS what it holds, and fetch a series, by DIMSE or by DICOMweb."""

import io
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from http import HTTPStatus
from itertools import islice, product, starmap
from typing import Any, NamedTuple

import requests
from pydicom import Dataset, uid
from pydicom.datadict import tag_for_keyword
from pydicom.multival import MultiValue
from pynetdicom import AE, AllStoragePresentationContexts, build_context, build_role, evt
from pynetdicom.status import STATUS_WARNING, code_to_category

from mmrnet.errors import PeerError
from mmrnet.pacs.peers import Destination, DimsePeer, RefusedError, WebPeer
from mmrnet.pacs.receiving.receiver import TRANSFER_SYNTAXES

Row = dict[str, str]
Keep = Callable[[bytes], None]
"""Given each DICOM file. It raises `ValueError` for one that was not asked for."""

# The Study Root information models.
_FIND, _MOVE, _GET = (uid.UID(f"1.2.840.10008.5.1.4.1.2.2.{end}") for end in (1, 2, 3))
_MAX_MATCHES = 100_000
_PAGE = 200
_SUCCESS, _CANCELLED, _OUT_OF_RESOURCES, _NOT_UNDERSTOOD = 0x0000, 0xFE00, 0xA700, 0xC000
_IMAGE_CLASSES = (
    uid.CTImageStorage,
    uid.EnhancedCTImageStorage,
    uid.LegacyConvertedEnhancedCTImageStorage,
    uid.SecondaryCaptureImageStorage,
    uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage,
)
# What scanners file under the modality CT besides images. C-GET must name each in advance.
_COMPANION_CLASSES = (
    uid.RawDataStorage,
    uid.XRayRadiationDoseSRStorage,
    uid.EnhancedSRStorage,
    uid.GrayscaleSoftcopyPresentationStateStorage,
    uid.MultiFrameTrueColorSecondaryCaptureImageStorage,
    uid.MultiFrameGrayscaleByteSecondaryCaptureImageStorage,
)


class Reply(NamedTuple):
    """The matches of a query.

    Attributes
    ----------
    cut_short
        How the peer showed that there may be more, such as "status 0xA700"; empty if it did not.
    is_paged
        Whether the peer gave page after page, up to an empty one.
    """

    rows: list[Row]
    cut_short: str = ""
    is_paged: bool = False


@dataclass(frozen=True)
class DimseArchive:
    """Fetches by C-GET, or by C-MOVE if given the host and port on which to receive."""

    peer: DimsePeer
    move_to: tuple[str, int] | None = None

    def find(self, level: str, keys: Mapping[str, str]) -> Reply:
        """Query at the level STUDY, SERIES or IMAGE. A key without a value is only returned."""
        rows: list[Row] = []
        code = None
        with self.peer.connect([build_context(_FIND)]) as association:
            deadline = time.monotonic() + self.peer.timeout_s
            for status, match in association.send_c_find(_identifier(level, keys), _FIND):
                code = status.get("Status")
                if match is not None:  # Only a pending reply has one.
                    rows.append({key: _text(match.get(key)) for key in keys})
                    _check_size(rows, self.peer)
            # Orthanc, for one, hangs up on a caller that may store but may not query.
            has_hung_up = code is None and not rows and time.monotonic() < deadline
        if code == _SUCCESS:
            return Reply(rows)
        if code is None:
            raise (RefusedError if has_hung_up else PeerError)(self._failure("C-FIND", code))
        if (
            rows
            or code == _CANCELLED
            or code & 0xFF00 == _OUT_OF_RESOURCES
            or code_to_category(code) == STATUS_WARNING
        ):
            return Reply(rows, f"status 0x{code:04X}")
        raise RefusedError(self._failure("C-FIND", code))

    def fetch(self, study_uid: str, series_uid: str, keep: Keep) -> None:
        """Pass each file of a series to `keep`."""
        keys = {"StudyInstanceUID": study_uid, "SeriesInstanceUID": series_uid}
        wanted = _identifier("SERIES", keys)
        disk_errors: list[OSError] = []

        def on_store(event: evt.Event) -> int:
            try:
                keep(event.encoded_dataset())
            except ValueError:
                return _NOT_UNDERSTOOD
            except OSError as error:
                disk_errors.append(error)
                return _OUT_OF_RESOURCES
            return _SUCCESS

        handlers = [(evt.EVT_C_STORE, on_store)]
        with ExitStack() as stack:
            if self.move_to:
                stack.callback(self._listen(self.move_to, handlers).shutdown)
                association = stack.enter_context(self.peer.connect([build_context(_MOVE)]))
                # A PACS need not report progress, so a whole series may pass in silence.
                association.dimse_timeout = association.network_timeout = 10 * self.peer.timeout_s
                replies = association.send_c_move(wanted, self.peer.calling_ae, _MOVE)
            else:
                # A context for each syntax lets the PACS send each image as it has stored it.
                images = starmap(build_context, product(_IMAGE_CLASSES, TRANSFER_SYNTAXES))
                contexts = [build_context(_GET), *images, *map(build_context, _COMPANION_CLASSES)]
                kinds = _IMAGE_CLASSES + _COMPANION_CLASSES
                roles = [build_role(kind, scp_role=True) for kind in kinds]
                connection = self.peer.connect(contexts, handlers, ext_neg=roles)
                association = stack.enter_context(connection)
                if all(one.abstract_syntax != _GET for one in association.accepted_contexts):
                    raise PeerError(f"{self.peer} does not offer C-GET. Use C-MOVE.")
                replies = association.send_c_get(wanted, _GET)
            final = Dataset()
            for status, _ in islice(replies, _MAX_MATCHES):
                final = status
        if disk_errors:
            raise disk_errors[0]
        code = final.get("Status")
        warned = code is not None and code_to_category(code) == STATUS_WARNING
        if code != _SUCCESS and not (warned and final.get("NumberOfFailedSuboperations") == 0):
            raise PeerError(self._failure("C-MOVE" if self.move_to else "C-GET", code))

    def _listen(self, address: tuple[str, int], handlers: list[Any]) -> AE:
        """Let any title call: many archives store from another one, and from another host."""
        entity = AE(self.peer.calling_ae)
        entity.require_called_aet = True
        entity.network_timeout = self.peer.timeout_s
        for context in AllStoragePresentationContexts:
            entity.add_supported_context(str(context.abstract_syntax), list(TRANSFER_SYNTAXES))
        handlers = [(evt.EVT_CONN_OPEN, self.peer.tune_socket), *handlers]
        try:
            entity.start_server(address, block=False, evt_handlers=handlers)
        except OSError as error:
            raise PeerError(
                f"Cannot listen on {address[0]}:{address[1]} for C-MOVE ({error.strerror})."
            ) from None
        return entity

    def _failure(self, service: str, code: int | None) -> str:
        if code is None:
            return f"{self.peer} broke off the {service} or did not answer in time."
        text = f"{self.peer} ended the {service} with status 0x{code:04X}."
        remedy = f" Check that it knows the address of {self.peer.calling_ae}."
        return text + remedy if service == "C-MOVE" else text


@dataclass(frozen=True)
class WebArchive:
    """The same by QIDO-RS and WADO-RS."""

    peer: WebPeer

    def find(self, level: str, keys: Mapping[str, str]) -> Reply:
        """Read page after page until one brings nothing new, since any may be cut short."""
        filters = {key: value for key, value in keys.items() if value}
        fields = [key for key in keys if key not in filters]
        study_uid, series_uid = map(filters.get, ("StudyInstanceUID", "SeriesInstanceUID"))
        rows: dict[tuple[str, ...], Row] = {}
        replies: list[requests.Response] = []
        offset, cut_short = 0, ""
        with self.peer.connect(replies) as client:
            while True:
                query: dict[str, Any] = {"limit": _PAGE, "offset": offset, "fields": fields}
                if level == "STUDY":
                    page = client.search_for_studies(search_filters=filters, **query)
                elif level == "SERIES":
                    page = client.search_for_series(study_uid, **query)
                else:
                    page = client.search_for_instances(study_uid, series_uid, **query)
                known = len(rows)
                for match in page:
                    row = {key: _json_text(match, key) for key in keys}
                    rows[tuple(row.values())] = row
                warning = replies[0].headers.get("Warning", "").lower()
                has_more = "additional results" in warning or "exceeded" in warning
                if len(rows) == known:
                    if len(page) == _PAGE:
                        cut_short = "it repeats a full page"
                    return Reply(list(rows.values()), cut_short, is_paged=not page)
                _check_size(rows, self.peer)
                cut_short = "it warns of further results" * has_more
                offset += len(page)

    def fetch(self, study_uid: str, series_uid: str, keep: Keep) -> None:
        """Pass each file of a series to `keep`, in the syntax in which the PACS has it."""
        replies: list[requests.Response] = []
        with self.peer.connect(replies) as client:
            as_stored = (("application/dicom", "*"),)
            for dataset in client.iter_series(study_uid, series_uid, media_types=as_stored):
                content = io.BytesIO()
                dataset.save_as(content)
                keep(content.getvalue())
        if replies[0].status_code == HTTPStatus.PARTIAL_CONTENT:
            raise PeerError(f"{self.peer} says that it sent only part of a series.")


Archive = DimseArchive | WebArchive


def archive_at(peer: Destination, move_to: tuple[str, int] | None = None) -> Archive:
    """Return the archive that speaks this peer's protocol."""
    return WebArchive(peer) if isinstance(peer, WebPeer) else DimseArchive(peer, move_to)


def _identifier(level: str, keys: Mapping[str, str]) -> Dataset:
    identifier = Dataset()
    identifier.QueryRetrieveLevel = level
    if not all(value.isascii() for value in keys.values()):
        identifier.SpecificCharacterSet = "ISO_IR 192"
    for key, value in keys.items():
        setattr(identifier, key, value)
    return identifier


def _text(value: object) -> str:
    if isinstance(value, list | MultiValue):
        return "\\".join(map(_text, value))
    return "" if value is None else str(value).strip()


def _json_text(match: Mapping[str, Any], keyword: str) -> str:
    return _text(match.get(f"{tag_for_keyword(keyword):08X}", {}).get("Value"))


def _check_size(rows: list[Row] | Mapping[Any, Row], peer: DimsePeer | WebPeer) -> None:
    if len(rows) > _MAX_MATCHES:
        raise PeerError(f"{peer} has over {_MAX_MATCHES:,} matches. Ask for fewer days at a time.")
