"""Answer the C-STORE and C-ECHO requests of an association that pynetdicom has negotiated.

pynetdicom's own path takes several times the processor time for an image: two threads poll each
association every millisecond, each fragment is copied many times, and commands become data sets.
The formats are those of DICOM PS3.8, section 9.3.5 and annex E, and of PS3.7, section 9.3.
"""

import io
import logging
import socket
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from pydicom.filereader import data_element_generator
from pynetdicom import PYNETDICOM_IMPLEMENTATION_UID

from mmrnet.pacs.receiving.spool import Spool
from mmrnet.pacs.receiving.transfers import Ending, Transfer

_P_DATA, _RELEASE, _ABORT = 4, 5, 7
_RELEASE_REPLY = struct.pack(">BxL4x", 6, 4)
_PROVIDER_ABORT = struct.pack(">BxL2xBx", _ABORT, 4, 2)
_PDU_HEADER, _FRAGMENT_HEADER = struct.Struct(">BxL"), struct.Struct(">LBB")
_IS_COMMAND, _IS_LAST = 1, 2
_SOP_CLASS, _FIELD, _MESSAGE_ID, _ANSWERED_ID = 0x0002, 0x0100, 0x0110, 0x0120
_DATA_SET_TYPE, _STATUS, _SOP_INSTANCE = 0x0800, 0x0900, 0x1000
_C_STORE, _C_ECHO, _NO_DATA_SET = b"\x01\x00", b"\x30\x00", b"\x01\x01"
_SUCCESS, _OUT_OF_RESOURCES, _CANNOT_UNDERSTAND = 0x0000, 0xA700, 0xC000
_BUFFER_BYTES = 2**18
_log = logging.getLogger(__name__)


class _Source(io.RawIOBase):
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if hasattr(socket, "TCP_QUICKACK"):  # Or a sender that waits for ours loses 40 ms an image.
            self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        return self._connection.recv_into(buffer)


class MessageHandler:
    """The messages of one association. `syntaxes` has the transfer syntax of each context.

    `max_pdu_bytes` is the longest PDU that the caller takes, or 0 if it has no limit.
    """

    def __init__(
        self,
        connection: socket.socket,
        syntaxes: Mapping[int, str],
        spool: Spool,
        transfer: Transfer,
        *,
        max_pdu_bytes: int,
    ) -> None:
        self._fragment_bytes = max(((max_pdu_bytes or _BUFFER_BYTES) - 6) // 2 * 2, 2)
        self._connection, self._syntaxes = connection, syntaxes
        self._spool, self._transfer = spool, transfer
        self._stream = io.BufferedReader(_Source(connection), _BUFFER_BYTES)
        self._command: dict[int, bytes] = {}
        self._parts: list[bytes] = []

    def answer_all(self) -> Ending:
        """Answer requests until the association ends, and say how it did."""
        ending: Ending
        try:
            ending = self._answer_requests()
        except TimeoutError:
            ending = "timed-out"
        except (OSError, EOFError):
            ending = "closed"
        except (ValueError, KeyError, struct.error):
            _log.warning("%r sent a message that is not a valid request.", self._transfer.title)
            ending = "broken"
        if self._command:
            self._spool.note_truncated_image(b"".join(self._parts), self._transfer)
        return "broken" if self._parts else ending

    def close(self, ending: Ending) -> None:
        with suppress(OSError):
            if ending not in ("aborted", "closed"):
                self._connection.settimeout(1)
                reply = _RELEASE_REPLY if ending == "released" else _PROVIDER_ABORT
                self._connection.sendall(reply)
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _answer_requests(self) -> Ending:
        while True:
            kind, length = _PDU_HEADER.unpack(self._read(_PDU_HEADER.size))
            if kind in (_RELEASE, _ABORT):
                self._read(4)
                return "released" if kind == _RELEASE else "aborted"
            if kind != _P_DATA:
                raise ValueError("a PDU of another kind")
            for context, flags in self._fragments(length):
                if bool(flags & _IS_COMMAND) == bool(self._command):
                    raise ValueError("a fragment out of turn")
                if flags & _IS_LAST:
                    self._complete(context)

    def _fragments(self, length: int) -> Iterator[tuple[int, int]]:
        """Add each fragment of a PDU to the message, and yield its context and flags."""
        while length:
            self._parts.append(b"")  # From here on, an end is in the middle of a message.
            size, context, flags = _FRAGMENT_HEADER.unpack(self._read(_FRAGMENT_HEADER.size))
            length -= 4 + size
            if size < 2 or length < 0:
                raise ValueError("a fragment that does not fit its PDU")
            left = size - 2
            while left:
                self._parts.append(part := self._stream.read1(min(left, _BUFFER_BYTES)))
                if not part:
                    raise EOFError
                left -= len(part)
            yield context, flags

    def _read(self, count: int) -> bytes:
        if len(data := self._stream.read(count)) < count:
            raise EOFError
        return data

    def _complete(self, context: int) -> None:
        """Act on a command or a data set that is now whole."""
        content, command = b"".join(self._parts), self._command
        if command:
            self._parts, self._command = [], {}
            self._reply(context, command, self._store(content))
            return
        elements = data_element_generator(io.BytesIO(content), True, True)
        command = {int(one.tag): one.value or b"" for one in elements}
        has_data_set = command[_DATA_SET_TYPE] != _NO_DATA_SET
        if command[_FIELD] == _C_STORE and has_data_set:
            self._parts, self._command = [_file_start(command, self._syntaxes[context])], command
        elif command[_FIELD] == _C_ECHO and not has_data_set:
            self._parts = []
            self._reply(context, command, _SUCCESS)
        else:
            raise ValueError("a request of another kind")

    def _store(self, content: bytes) -> int:
        try:
            self._spool.store(content, self._transfer)
        except ValueError as error:
            _log.warning("Refused an object from %r: %s.", self._transfer.title, error)
            return _CANNOT_UNDERSTAND
        except OSError as error:
            _log.warning("Refused an object from %r: %s.", self._transfer.title, error.strerror)
            return _OUT_OF_RESOURCES
        return _SUCCESS

    def _reply(self, context: int, request: dict[int, bytes], status: int) -> None:
        values = {tag: request[tag] for tag in (_SOP_CLASS, _SOP_INSTANCE) if tag in request} | {
            _FIELD: request[_FIELD][:1] + b"\x80",
            _ANSWERED_ID: request[_MESSAGE_ID],
            _DATA_SET_TYPE: _NO_DATA_SET,
            _STATUS: struct.pack("<H", status),
        }
        body = b"".join(
            struct.pack("<2xHL", tag, len(value := _even(values[tag]))) + value
            for tag in sorted(values)
        )
        body = struct.pack("<4xLL", 4, len(body)) + body
        while body:
            part, body = body[: self._fragment_bytes], body[self._fragment_bytes :]
            flags = _IS_COMMAND if body else _IS_COMMAND | _IS_LAST
            fragment = _FRAGMENT_HEADER.pack(len(part) + 2, context, flags) + part
            self._connection.sendall(_PDU_HEADER.pack(_P_DATA, len(fragment)) + fragment)


def _file_start(command: dict[int, bytes], syntax: str) -> bytes:
    """Return the preamble and the file meta information for a request's data set (PS3.10, 7.1)."""
    uids = {
        0x02: command[_SOP_CLASS],
        0x03: command[_SOP_INSTANCE],
        0x10: syntax.encode(),
        0x12: PYNETDICOM_IMPLEMENTATION_UID.encode(),
    }
    meta = struct.pack("<HH2s2xL2s", 2, 1, b"OB", 2, b"\x00\x01") + b"".join(
        struct.pack("<HH2sH", 2, element, b"UI", len(value := _even(uid))) + value
        for element, uid in uids.items()
    )
    return struct.pack("<128x4sHH2sHL", b"DICM", 2, 0, b"UL", 4, len(meta)) + meta


def _even(value: bytes) -> bytes:
    return value + b"\x00" * (len(value) % 2)
