"""Answer C-ECHO and C-STORE from allowed callers, and put what they send in the spool."""

import ipaddress
import logging
import select
import socket
import socketserver
import ssl
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from pydicom import uid
from pynetdicom import AE, AllStoragePresentationContexts, build_context, evt
from pynetdicom.events import Event
from pynetdicom.pdu import A_ASSOCIATE_AC
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]
from pynetdicom.transport import ThreadedAssociationServer

from mmrnet.errors import PeerError, RunError
from mmrnet.pacs.peers import Tls, keep_identifiers_out_of_logs
from mmrnet.pacs.receiving.messages import MessageHandler
from mmrnet.pacs.receiving.spool import Spool
from mmrnet.pacs.receiving.transfers import Ending, Transfer

TRANSFER_SYNTAXES = (
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRLittleEndian,
    uid.DeflatedExplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.RLELossless,
    *uid.JPEGTransferSyntaxes,
    *uid.JPEGLSTransferSyntaxes,
    uid.JPEG2000Lossless,
    uid.JPEG2000,
    uid.HTJ2KLossless,
    uid.HTJ2KLosslessRPCL,
    uid.HTJ2K,
)
MAX_ASSOCIATIONS = 128
IDLE_LIMIT_S = 60

_SOP_CLASSES = {Verification, *(one.abstract_syntax for one in AllStoragePresentationContexts)}
_MAX_PDU_BYTES = 2**20
_GRACE_S = 8  # Orthanc keeps an idle association open for 5 s.
_CALLER_NOT_RECOGNISED = (1, 1, 3)
_log = logging.getLogger(__name__)


class Caller(NamedTuple):
    """An AE title that may call, from anywhere or from one network."""

    title: str
    network: ipaddress.IPv4Network | ipaddress.IPv6Network | None

    def matches(self, title: str, address: str) -> bool:
        found = ipaddress.ip_address(address)
        found = getattr(found, "ipv4_mapped", None) or found
        return title.strip() == self.title and (self.network is None or found in self.network)


def parse_callers(texts: Iterable[str], host: str) -> list[Caller]:
    """Read `AET`, `AET@ADDRESS` or `AET@NETWORK/BITS`. Only on loopback may there be none.

    Examples
    --------
    >>> parse_callers(["PACS@10.1.2.0/24"], "10.1.2.3")[0].matches("PACS", "10.1.3.4")
    False
    """
    callers = []
    for text in texts:
        title, at, network = text.partition("@")
        if not 0 < len(title.strip()) <= 16:
            raise ValueError(f"{text!r} does not start with an AE title of 1 to 16 characters.")
        callers.append(Caller(title.strip(), ipaddress.ip_network(network, False) if at else None))
    if not callers and not _is_loopback(host):
        raise ValueError(f"To listen on {host!r}, name who may call: --allow AET@ADDRESS.")
    return callers


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


@contextmanager
def receiving(
    spool: Spool,
    address: tuple[str, int],
    *,
    ae_title: str,
    callers: list[Caller],
    tls: Tls | None,
) -> Iterator[int]:
    """Listen for as long as the block lasts, and yield the port."""
    keep_identifiers_out_of_logs()
    try:
        entity = AE(ae_title)
    except ValueError:
        raise PeerError(f"Our AE title {ae_title!r} is not 1 to 16 plain characters.") from None
    entity.maximum_associations, entity.maximum_pdu_size = MAX_ASSOCIATIONS, _MAX_PDU_BYTES
    entity.network_timeout = IDLE_LIMIT_S
    cut = threading.Event()
    handlers: list[Any] = [
        (evt.EVT_CONN_CLOSE, _stop_waiting),
        (evt.EVT_REQUESTED, _negotiate, [callers]),
        (evt.EVT_PDU_SENT, _handle_messages, [spool, cut]),
        (evt.EVT_ESTABLISHED, _stand_by),
    ]
    try:
        server: Any = entity.make_server(
            address,
            contexts=[build_context(Verification)],
            evt_handlers=handlers,
            server_class=_Server,
            tls=_server_context(tls) if tls else None,
        )
    except OSError as error:
        raise RunError(
            f"Cannot listen on {address[0]}:{address[1]} ({error.strerror}). Choose another --port."
        ) from None
    threading.Thread(target=server.serve_forever, name="receiver", daemon=True).start()
    try:
        yield server.server_address[1]
    finally:
        server.shutdown()
        # A study whose association we cut would be held, though all its images may have come.
        _wait_for_transfers(spool)
        cut.set()
        server.cut_associations()
        _wait_for_transfers(spool)


def _wait_for_transfers(spool: Spool) -> None:
    deadline = time.monotonic() + _GRACE_S
    while spool.transfers.is_any_open() and time.monotonic() < deadline:
        time.sleep(0.05)


def _server_context(tls: Tls) -> ssl.SSLContext:
    if not (tls.certificate and tls.ca):
        raise PeerError(
            "TLS needs our --tls-certificate, and the --tls-ca that signs the callers'."
        )
    tls.client_context()  # It says what is wrong with a file.
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tls.ca)
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(tls.certificate, tls.key, password="")
    return context


class _Server(ThreadedAssociationServer):
    """Waits for each peer's first bytes, and shakes hands, on that peer's own thread.

    pynetdicom does TLS in its one accept loop, and counts a silent connection as an association.
    """

    daemon_threads = True
    request_queue_size = MAX_ASSOCIATIONS

    def __init__(self, *arguments: Any, tls: ssl.SSLContext | None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._tls = tls
        self._is_closed = False

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        try:
            request.settimeout(IDLE_LIMIT_S)
            request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls:
                request = self._tls.wrap_socket(request, server_side=True)
            has_spoken = (self._tls and request.pending()) or _is_readable(request)
        except OSError as error:
            _log.warning("A connection from %s failed (%s).", client_address[0], error)
            has_spoken = False
        if has_spoken and not self._is_closed:
            super().process_request_thread(request, client_address)
        else:
            request.close()

    def shutdown(self) -> None:
        self._is_closed = True
        socketserver.BaseServer.shutdown(self)
        self.server_close()

    def cut_associations(self) -> None:
        # An abort would wait for a peer that stalls in the middle of a message.
        for association in self.active_associations:
            transport: Any = association.dul.socket
            with suppress(OSError, TypeError):  # It has just ended.
                # After TLS's own method, bytes that are waiting would be read without decryption.
                socket.socket.shutdown(transport.socket, socket.SHUT_RDWR)


def _is_readable(connection: socket.socket) -> bool:
    waiting = select.poll()
    waiting.register(connection, select.POLLIN)
    return bool(waiting.poll(1000 * IDLE_LIMIT_S))


def _stop_waiting(event: Event) -> None:
    """Free the place of a peer that left without a request, as port checks do."""
    if event.assoc.requestor.primitive is None:
        event.assoc.dul.to_user_queue.put(None)  # type: ignore[arg-type]


def _negotiate(event: Event, callers: list[Caller]) -> None:
    association = event.assoc
    request: Any = association.requestor.primitive
    title, address = request.calling_ae_title, association.requestor.address
    if callers and not any(caller.matches(title, address) for caller in callers):
        _log.warning("Rejected %r at %s, which is not an allowed caller.", title, address)
        association.acse.send_reject(*_CALLER_NOT_RECOGNISED)
        association.kill()
        return
    # In the caller's order of preference, so that it need not convert its files.
    offers: dict[str, list[str]] = {Verification: []}
    for context in request.presentation_context_definition_list:
        if context.abstract_syntax in _SOP_CLASSES:
            known = [one for one in context.transfer_syntax if one in TRANSFER_SYNTAXES]
            offers.setdefault(context.abstract_syntax, []).extend(known)
    association.acceptor.supported_contexts = [
        build_context(sop_class, syntaxes or [uid.ImplicitVRLittleEndian])
        for sop_class, syntaxes in offers.items()
    ]


def _handle_messages(event: Event, spool: Spool, cut: threading.Event) -> None:
    """Take over the connection once it is accepted, on the thread that would otherwise read it."""
    if not isinstance(event.pdu, A_ASSOCIATE_AC):
        return
    association: Any = event.assoc
    transfer = Transfer(title=association.requestor.ae_title, address=association.requestor.address)
    syntaxes = {one.context_id: one.transfer_syntax[0] for one in association.accepted_contexts}
    connection, limit = association.dul.socket.socket, association.requestor.maximum_length or 0
    handler = MessageHandler(connection, syntaxes, spool, transfer, max_pdu_bytes=limit)
    ending: Ending = "broken"
    try:
        ending = handler.answer_all()
    finally:
        if cut.is_set() and ending != "released":
            ending = "interrupted"
        try:
            spool.transfers.end(transfer, ending)
        finally:
            handler.close(ending)


def _stand_by(event: Event) -> None:
    """Keep the association's other thread from polling until the connection has closed."""
    event.assoc.dul.join()
