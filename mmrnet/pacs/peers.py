"""Name a PACS, and connect to it and to nothing else."""

import logging
import os
import re
import socket
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from xml.etree.ElementTree import ParseError

import requests
from dicomweb_client import DICOMwebClient
from pynetdicom import AE, Association, _config, evt
from pynetdicom.presentation import PresentationContext

from mmrnet.errors import PeerError
from mmrnet.pacs.defaults import AE_TITLE

__all__ = [
    "Destination",
    "DimsePeer",
    "RefusedError",
    "Tls",
    "WebPeer",
    "keep_identifiers_out_of_logs",
    "parse_destination",
]

DEFAULT_TIMEOUT_S = 60.0

_TITLE = r"(?! *(?:@|$))[ -\[\]-~]{1,16}"
_ADDRESS = re.compile(rf"({_TITLE})@(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):(\d{{1,5}})")
_REJECTED_PERMANENTLY = 1
# A token can be renewed, and a busy service recovers.
_PASSING = (HTTPStatus.UNAUTHORIZED, HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_CREDENTIALS = (
    "MMRNET_PACS_TOKEN_FILE, MMRNET_PACS_TOKEN, or MMRNET_PACS_USER and MMRNET_PACS_PASSWORD"
)


class RefusedError(PeerError):
    """The peer was reached, and does not serve such a request. Asking again will not help."""


def keep_identifiers_out_of_logs() -> None:
    """Stop the network libraries from logging queries, replies and addresses that hold UIDs."""
    _config.LOG_REQUEST_IDENTIFIERS = _config.LOG_RESPONSE_IDENTIFIERS = False
    for name in ("pynetdicom", "dicomweb_client", "urllib3"):
        logging.getLogger(name).setLevel(logging.ERROR)


@dataclass(frozen=True, kw_only=True)
class Tls:
    """PEM files: the authority that vouches for the peer, and our own certificate and key.

    Without `ca`, the usual public authorities are trusted. `key` may lie within `certificate`.
    """

    ca: Path | None = None
    certificate: Path | None = None
    key: Path | None = None

    @classmethod
    def from_environment(cls) -> "Tls | None":
        """Read `MMRNET_PACS_CA`, `MMRNET_PACS_CERTIFICATE` and `MMRNET_PACS_KEY`, if any is set."""
        variables = {name: f"MMRNET_PACS_{name.upper()}" for name in ("ca", "certificate", "key")}
        files = {name: Path(text) for name, one in variables.items() if (text := os.getenv(one))}
        return cls(**files) if files else None

    def client_context(self) -> ssl.SSLContext:
        """Return a context that checks the peer's certificate and host name."""
        if self.key and not self.certificate:
            raise PeerError(f"The TLS key {self.key} is given without its certificate.")
        try:
            context = ssl.create_default_context(cafile=self.ca)
            if self.certificate:
                # With no password given, OpenSSL would wait for one at the terminal.
                context.load_cert_chain(self.certificate, self.key, password="")
        except OSError as error:
            files = ", ".join(str(f) for f in (self.ca, self.certificate, self.key) if f)
            raise PeerError(
                f"Cannot load the TLS files {files} ({error.strerror}). Give unencrypted PEM files."
            ) from None
        return context


@dataclass(frozen=True, kw_only=True)
class DimsePeer:
    """A DICOM node. `calling_ae` is the title under which we call it."""

    ae_title: str
    host: str
    port: int
    calling_ae: str = AE_TITLE
    tls: Tls | None = None
    timeout_s: float = DEFAULT_TIMEOUT_S

    def __str__(self) -> str:
        return f"{self.ae_title}@{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"

    @contextmanager
    def connect(
        self, contexts: Sequence[PresentationContext], handlers: Sequence[Any] = (), **options: Any
    ) -> Iterator[Association]:
        """Yield an association, or raise `PeerError`. `options` go to `AE.associate`."""
        keep_identifiers_out_of_logs()
        entity = AE(self.calling_ae)
        entity.connection_timeout = entity.acse_timeout = self.timeout_s
        entity.dimse_timeout = entity.network_timeout = self.timeout_s
        try:
            association = entity.associate(
                self.host,
                self.port,
                list(contexts),
                ae_title=self.ae_title,
                tls_args=(self.tls.client_context(), self.host) if self.tls else None,
                evt_handlers=[(evt.EVT_CONN_OPEN, self.tune_socket), *handlers],
                **options,
            )
        except OSError as error:
            raise PeerError(f"Cannot reach {self} ({error.strerror}). Check the host.") from None
        if association.is_rejected:
            answer: Any = association.acceptor.primitive
            raise (RefusedError if answer.result == _REJECTED_PERMANENTLY else PeerError)(
                f"{self} rejected the association. Check its AE title, and that it knows ours, "
                f"{self.calling_ae}."
            )
        if not association.is_established:
            if association.rejected_contexts:
                raise RefusedError(f"{self} offers none of the services that we asked for.")
            raise PeerError(f"Cannot reach {self}. Check that it is up, its port, and TLS.")
        protect_replies(association)
        try:
            yield association
        except BaseException:
            association.abort()
            raise
        association.release()

    def tune_socket(self, event: Any) -> None:
        """Handle `EVT_CONN_OPEN`: pynetdicom would wait for ever on half a message."""
        connection = event.assoc.dul.socket.socket
        connection.settimeout(self.timeout_s)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def protect_replies(association: Any) -> None:
    """Keep the thread that polls an association for requests from taking a reply of the peer.

    pynetdicom pauses that thread while we wait, but not reliably on a busy machine. A reply that
    it takes is dropped: a C-STORE then times out, and a C-FIND silently lacks a match.
    """
    take = association.dimse.get_msg
    association.dimse.get_msg = lambda block=False: take(block) if block else (None, None)


@dataclass(frozen=True, kw_only=True)
class WebPeer:
    """A DICOMweb service.

    Credentials are read at each connection, and are never stored: a bearer token from the file
    `MMRNET_PACS_TOKEN_FILE` or from `MMRNET_PACS_TOKEN`, or else `MMRNET_PACS_USER` and
    `MMRNET_PACS_PASSWORD`.
    """

    url: str
    tls: Tls | None = None
    timeout_s: float = DEFAULT_TIMEOUT_S

    def __str__(self) -> str:
        return self.url

    @contextmanager
    def connect(self, replies: list[requests.Response] | None = None) -> Iterator[DICOMwebClient]:
        """Yield a client whose failures become `PeerError`. `replies` holds the latest reply."""
        keep_identifiers_out_of_logs()

        def receive(reply: requests.Response, **_: object) -> None:
            # The client ignores a JSON or XML reply whose type goes on to name a character set.
            kind = reply.headers.get("Content-Type", "")
            if kind.startswith("application/"):
                reply.headers["Content-Type"] = kind.partition(";")[0].strip()
            # It would also drop the receipt that says why no file was stored.
            if reply.request.method == "POST" and reply.status_code == HTTPStatus.CONFLICT:
                reply.status_code = HTTPStatus.ACCEPTED
            if replies is not None:
                replies[:] = [reply]

        # The libraries' messages quote the address, which can hold an accession number.
        try:
            with self._session() as session:
                client = DICOMwebClient(
                    self.url, session, callback=receive, permissive_uid=True, timeout=self.timeout_s
                )
                client.set_http_retry_params(retry=False)
                yield client
        except requests.TooManyRedirects:
            raise PeerError(f"{self} redirects us elsewhere. Give the final address.") from None
        except requests.HTTPError as error:
            status = error.response.status_code if error.response is not None else 0
            remedy = f" Check {_CREDENTIALS}." * (status in (401, 403))
            is_faulty = status < 500 and status not in _PASSING
            kind = RefusedError if is_faulty or status == HTTPStatus.NOT_IMPLEMENTED else PeerError
            raise kind(f"{self} answered with HTTP status {status}.{remedy}") from None
        except (ValueError, KeyError, ParseError):
            raise RefusedError(
                f"{self} sent a reply that is not DICOMweb. Check the URL."
            ) from None
        except requests.RequestException as error:
            raise PeerError(
                f"Cannot reach {self} ({type(error).__name__}). Check that it is up, and TLS."
            ) from None

    def _session(self) -> requests.Session:
        session = requests.Session()
        session.trust_env = False  # No proxy, and no .netrc.
        session.max_redirects = 0
        session.headers["Accept"] = "application/dicom+json"
        if token := _token():
            session.headers["Authorization"] = f"Bearer {token}"
        elif user := os.environ.get("MMRNET_PACS_USER"):
            password = os.environ.get("MMRNET_PACS_PASSWORD", "")
            session.auth = requests.auth.HTTPBasicAuth(user.encode(), password.encode())
        if self.tls and self.tls.ca:
            session.verify = str(self.tls.ca)
        if self.tls and self.tls.certificate:
            session.cert = (str(self.tls.certificate), str(self.tls.key or self.tls.certificate))
        return session


def _token() -> str:
    """Read the file anew each time, since a token that expires is renewed there."""
    if not (file := os.environ.get("MMRNET_PACS_TOKEN_FILE")):
        return os.environ.get("MMRNET_PACS_TOKEN", "").strip()
    try:
        token = Path(file).read_text("utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise PeerError(f"Cannot read the token file {file} ({error.strerror}).") from None
    if not re.fullmatch(r"[!-~]+", token):
        raise PeerError(f"The token file {file} must hold the token alone, on one line.")
    return token


Destination = DimsePeer | WebPeer


def parse_destination(
    text: str,
    *,
    calling_ae: str | None = None,
    tls: Tls | None = None,
    timeout_s: float = DEFAULT_TIMEOUT_S,
) -> Destination:
    """Return the peer named by `AET@HOST:PORT` or by a DICOMweb URL, without connecting to it.

    `calling_ae` defaults to `$MMRNET_AE_TITLE` or MMRNET, and `tls` to `Tls.from_environment()`.

    Raises
    ------
    PeerError
        If the text is neither, or the TLS files cannot be loaded.

    Examples
    --------
    >>> parse_destination("PACS@127.0.0.1:104").port
    104
    """
    tls = tls or Tls.from_environment()
    if tls:
        tls.client_context()
    if "://" in text:
        return WebPeer(url=_checked_url(text, tls), tls=tls, timeout_s=timeout_s)
    match = _ADDRESS.fullmatch(text)
    if not match or not 0 < int(match[4]) < 2**16:
        raise PeerError(
            "Name the PACS as AET@HOST:PORT, with a title of 1 to 16 characters, or by the "
            "http(s):// address of its DICOMweb service."
        )
    calling_ae = calling_ae or os.environ.get("MMRNET_AE_TITLE") or AE_TITLE
    if not re.fullmatch(_TITLE, calling_ae):
        raise PeerError(f"Our AE title {calling_ae!r} is not 1 to 16 plain characters.")
    return DimsePeer(
        ae_title=match[1].strip(),
        host=match[2] or match[3],
        port=int(match[4]),
        calling_ae=calling_ae,
        tls=tls,
        timeout_s=timeout_s,
    )


def _checked_url(text: str, tls: Tls | None) -> str:
    """Messages do not quote the text, which may hold a password."""
    try:
        parts = urlsplit(text)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise PeerError("A DICOMweb address has the form https://HOST[:PORT]/PATH.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise PeerError(
            f"A DICOMweb address must hold no credentials or query. Set {_CREDENTIALS}."
        )
    if tls and parts.scheme == "http":
        raise PeerError("TLS files are given, but the DICOMweb address is http://. Use https://.")
    return parts.geturl().rstrip("/")
