"""Send DICOM files to a PACS, and make sure that it took every one."""

from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path

import requests
from pydicom import Dataset, dcmread
from pydicom.errors import InvalidDicomError
from pydicom.uid import ImplicitVRLittleEndian
from pynetdicom import build_context
from pynetdicom.status import STATUS_SUCCESS, STATUS_WARNING, code_to_category

from mmrnet.dicom.files import brief
from mmrnet.errors import PeerError
from mmrnet.pacs.peers import Destination, DimsePeer, WebPeer

__all__ = ["send"]


def send(files: Sequence[Path], destination: Destination) -> None:
    """Store files by C-STORE or STOW-RS, in one attempt. Sending them again makes no duplicate.

    Raises
    ------
    PeerError
        Unless the peer accepted every file. A warning, such as of a coerced value, is acceptance.
    """
    datasets = [_read(file) for file in files]
    if not datasets:
        return
    if isinstance(destination, DimsePeer):
        _c_store(datasets, destination)
    else:
        _stow(datasets, destination)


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
                problems.append(f"it does not accept {kind}")
                continue
            except RuntimeError:  # The association has ended.
                status = None
            if status is None:
                problems.append("it broke off or did not answer in time")
                break
            if code_to_category(status) not in (STATUS_SUCCESS, STATUS_WARNING):
                problems.append(f"it answered {kind} with status 0x{status:04X}")
    if problems:
        raise PeerError(f"{peer} did not store every file: {'; '.join(dict.fromkeys(problems))}.")


def _stow(datasets: list[Dataset], peer: WebPeer) -> None:
    replies: list[requests.Response] = []
    with peer.connect(replies) as client:
        receipt = client.store_instances(datasets)
    if failed := receipt.get("FailedSOPSequence") or receipt.get("OtherFailuresSequence"):
        reasons = ", ".join(sorted({f"0x{item.get('FailureReason') or 0:04X}" for item in failed}))
        raise PeerError(f"{peer} refused {len(failed)} of {len(datasets)} files: reason {reasons}.")
    stored = {
        one.get("ReferencedSOPInstanceUID") for one in receipt.get("ReferencedSOPSequence", [])
    }
    # A bare 200 says that all were stored. One with other content may be a login page.
    is_bare_success = replies[0].status_code == HTTPStatus.OK and not replies[0].content
    if not is_bare_success and any(one.SOPInstanceUID not in stored for one in datasets):
        raise PeerError(f"{peer} did not confirm every file. Check the URL, and its own log.")
