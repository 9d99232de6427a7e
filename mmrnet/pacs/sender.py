"""Send DICOM files to a PACS, and make sure that it took every one."""

import logging
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path

import requests
from pydicom import Dataset, dcmread
from pydicom.errors import InvalidDicomError
from pydicom.uid import (
    ImplicitVRLittleEndian,
    KeyObjectSelectionDocumentStorage,
    SegmentationStorage,
)
from pynetdicom import build_context
from pynetdicom.status import STATUS_SUCCESS, STATUS_WARNING, code_to_category

from mmrnet.dicom.reading.files import brief
from mmrnet.errors import PeerError
from mmrnet.pacs.peers import Destination, DimsePeer, RefusedError, WebPeer

# Duplicate SOP Instance, and the Azure DICOM service's code for it. Its 45071 is "being stored".
_ALREADY_STORED = (0x0111, 45070)
_CLASS_NOT_SUPPORTED, _NOT_AUTHORISED = 0x0122, 0x0124
_ACCEPTED = (STATUS_SUCCESS, STATUS_WARNING)
# What an archive may not support, and what follows from that.
_OPTIONAL = {
    KeyObjectSelectionDocumentStorage: "rejection notes (Key Object Selection documents), so it "
    "goes on showing the withdrawn result. Delete that there by hand.",
    SegmentationStorage: "DICOM Segmentations, so only the capture shows the tumour's outline.",
}
_log = logging.getLogger(__name__)


def send(files: Sequence[Path], destination: Destination) -> None:
    """Store files by C-STORE or STOW-RS, in one attempt. Sending them again makes no duplicate.

    Raises
    ------
    PeerError
        Unless the peer accepted every file. A warning, such as of a coerced value, is acceptance,
        and so is "already stored". A peer that takes no rejection notes or no segmentations is
        only warned of.
    """
    datasets = [_read(file) for file in files]
    if not datasets:
        return
    if isinstance(destination, DimsePeer):
        _c_store(datasets, destination)
        return
    # Apart, since a service may turn down a whole request for one object that it does not know.
    extras = [one for one in datasets if one.SOPClassUID in _OPTIONAL]
    if others := [one for one in datasets if one.SOPClassUID not in _OPTIONAL]:
        _stow(others, destination)
    for extra in extras:
        try:
            _stow([extra], destination)
        except RefusedError:
            _warn_of(extra, destination)


def _is_lasting(status: int) -> bool:
    """Tell whether a failure is about the kind of object: see PS3.4 B.2.3 and PS3.7 Annex C."""
    return (
        status in (_CLASS_NOT_SUPPORTED, _NOT_AUTHORISED)
        or 0xA800 <= status <= 0xAAFF
        or status >> 12 == 0xC
    )


def _warn_of(refused: Dataset, peer: Destination) -> None:
    _log.warning("%s does not take %s", peer, _OPTIONAL[refused.SOPClassUID])


def _read(file: Path) -> Dataset:
    try:
        return dcmread(file)
    except (OSError, InvalidDicomError) as error:
        raise PeerError(f"Cannot send {file}: it is unreadable ({brief(error)}).") from None


def _c_store(datasets: list[Dataset], peer: DimsePeer) -> None:
    offers = dict.fromkeys(
        (dataset.SOPClassUID, syntax)
        for dataset in datasets
        for syntax in (dataset.file_meta.TransferSyntaxUID, ImplicitVRLittleEndian)
    )
    problems = []
    with peer.connect([build_context(*offer) for offer in offers]) as association:
        # All are tried, so that a PACS that takes no reports still gets the capture.
        for dataset in datasets:
            kind = dataset.SOPClassUID.name
            try:
                status = association.send_c_store(dataset).get("Status")
            except ValueError:
                if dataset.SOPClassUID in _OPTIONAL:
                    _warn_of(dataset, peer)
                else:
                    problems.append(f"it does not accept {kind}")
                continue
            except RuntimeError:  # The association has ended.
                status = None
            if status is None:
                problems.append("it broke off or did not answer in time")
                break
            if status in _ALREADY_STORED or code_to_category(status) in _ACCEPTED:
                continue
            if dataset.SOPClassUID in _OPTIONAL and _is_lasting(status):
                _warn_of(dataset, peer)
            else:
                problems.append(f"it answered {kind} with status 0x{status:04X}")
    if problems:
        raise PeerError(f"{peer} did not store every file: {'; '.join(dict.fromkeys(problems))}.")


def _stow(datasets: list[Dataset], peer: WebPeer) -> None:
    replies: list[requests.Response] = []
    with peer.connect(replies) as client:
        receipt = client.store_instances(datasets)
    failures = [*receipt.get("FailedSOPSequence", []), *receipt.get("OtherFailuresSequence", [])]
    reasons = [item.get("FailureReason") or 0 for item in failures]
    if refused := [reason for reason in reasons if reason not in _ALREADY_STORED]:
        codes = ", ".join(sorted({f"0x{reason:04X}" for reason in refused}))
        kind = RefusedError if all(map(_is_lasting, refused)) else PeerError
        raise kind(f"{peer} refused {len(refused)} of {len(datasets)} files: reason {codes}.")
    items = [*receipt.get("ReferencedSOPSequence", []), *failures]
    stored = {one.get("ReferencedSOPInstanceUID") for one in items}
    # A bare 200 says that all were stored. One with other content may be a login page.
    is_bare_success = replies[0].status_code == HTTPStatus.OK and not replies[0].content
    if not is_bare_success and any(one.SOPInstanceUID not in stored for one in datasets):
        raise PeerError(
            f'{peer} answered "{replies[0].reason}", and did not confirm every file. Check the '
            "URL, and its own log."
        )
