"""How both ends of a new connection prove that they know the job's key, without sending it.

The callee sends a random challenge. The caller answers with a challenge of its own, its rank, the
purpose of the call, and a proof that covers all of these. The callee then sends its own proof. Each
message has a fixed length, and nothing else is read until both proofs are right.
"""

import hmac
import os
import socket
import struct
from typing import NamedTuple

_GREETING = b"ringreduce tcp 1"
_RANDOM_BYTES, _PROOF_BYTES = 16, 32
_CLAIM = struct.Struct(f"!{_RANDOM_BYTES}sI32s")
RESPONSE_BYTES = _CLAIM.size + _PROOF_BYTES
REFUSAL = bytes(_PROOF_BYTES)


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host} port {self.port}"


class WrongKey(ConnectionError):
    """The other end speaks our protocol, but belongs to another job."""


class Caller(NamedTuple):
    rank: int
    purpose: bytes  # This is from `digest_of`.


def digest_of(text: str, key: bytes = b"") -> bytes:
    return hmac.digest(key, os.fsencode(text), "sha256")


def new_challenge() -> bytes:
    return _GREETING + os.urandom(_RANDOM_BYTES)


def examine_response(key: bytes, challenge: bytes, response: bytes) -> tuple[Caller | None, bytes]:
    """Return the caller, or None if its proof is wrong, and the reply to send."""
    claim, proof = response[: _CLAIM.size], response[_CLAIM.size :]
    if not hmac.compare_digest(proof, _proof(key, b"caller", challenge, claim)):
        return None, REFUSAL
    return Caller(*_CLAIM.unpack(claim)[1:]), _proof(key, b"callee", challenge, claim)


def dial(address: Address, key: bytes, rank: int, purpose: str, seconds: float) -> socket.socket:
    """Return a proven, blocking connection, or raise OSError. Each step may take `seconds`."""
    connection = socket.create_connection(address, seconds)
    try:
        if connection.getsockname() == connection.getpeername():
            # Calls to a closed local port end up taking it. A reset frees it at once.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            raise ConnectionRefusedError("nothing listens there")
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        challenge = _receive(connection, len(_GREETING) + _RANDOM_BYTES)
        if not challenge.startswith(_GREETING):
            raise ConnectionError("some other program listens there")
        claim = _CLAIM.pack(os.urandom(_RANDOM_BYTES), rank, digest_of(purpose))
        connection.sendall(claim + _proof(key, b"caller", challenge, claim))
        reply = _receive(connection, _PROOF_BYTES)
        if not hmac.compare_digest(reply, _proof(key, b"callee", challenge, claim)):
            raise WrongKey("the job there has another secret")
    except BaseException:
        connection.close()
        raise
    connection.settimeout(None)
    return connection


def _proof(key: bytes, role: bytes, challenge: bytes, claim: bytes) -> bytes:
    return hmac.digest(key, role + challenge + claim, "sha256")


def _receive(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (piece := connection.recv(size - len(data))):
            raise ConnectionResetError("the connection was closed")
        data += piece
    return data
