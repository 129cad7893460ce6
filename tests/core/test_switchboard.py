"""Only a caller with the key gets in, and no other can hold it up. All sockets are on loopback."""

import contextlib
import random
import socket
import struct
import threading
import time
import tracemalloc

import psutil
import pytest

from ringreduce.core.bootstrap.tcp import handshake, switchboard
from ringreduce.core.bootstrap.tcp.handshake import WrongKey, dial
from ringreduce.core.bootstrap.tcp.meeting import MEETING, host_meeting

from jobs import eventually

KEY = b"the job's key"


@pytest.fixture
def port():
    listener = switchboard.listen_at("127.0.0.1")
    with contextlib.closing(switchboard.Switchboard(listener, KEY)) as board:
        board.address = switchboard.address_of(listener)
        yield board


def assert_a_rank_gets_in(board):
    with dial(board.address, KEY, 7, "work", 60) as ours, board.answer("work", [7], 0)[7] as theirs:
        ours.sendall(b"hello")
        assert theirs.recv(5) == b"hello"
    assert not board._waiting


def response_to(challenge, key=KEY):
    claim = struct.pack("!16sI32s", bytes(16), 7, handshake.digest_of("work"))
    return claim + handshake._proof(key, b"caller", challenge, claim)


def rest_of(connection):
    data = b""
    with contextlib.suppress(ConnectionError):
        while piece := connection.recv(4096):
            data += piece
    return data


def test_a_wrong_key_is_refused(port):
    with pytest.raises(WrongKey):
        dial(port.address, b"another", 7, "work", 60)
    assert_a_rank_gets_in(port)


def test_a_call_that_connects_to_itself_frees_the_port(monkeypatch):
    own = socket.socket()
    own.settimeout(60)
    own.bind(("127.0.0.1", 0))
    own.connect(address := own.getsockname())
    monkeypatch.setattr(socket, "create_connection", lambda *_: own)
    with pytest.raises(ConnectionRefusedError):
        dial(address, KEY, 7, "work", 60)
    switchboard.listen_at(*address).close()


def test_a_recorded_response_does_not_work_again(port):
    with socket.create_connection(port.address, 60) as first:
        first.sendall(response := response_to(first.recv(32)))
        port.answer("work", [7], 60)[7].close()
    with socket.create_connection(port.address, 60) as second:
        second.sendall(response)
        assert rest_of(second)[32:] == handshake.REFUSAL
    assert not port._waiting


def test_a_seeded_fuzz_of_what_callers_send(port):
    rng, descriptors = random.Random(0), psutil.Process().num_fds()
    tracemalloc.start()
    for _ in range(1500):
        with socket.create_connection(port.address, 60) as caller:
            right = response_to(caller.recv(32))
            flipped = bytearray(right)
            flipped[rng.randrange(len(right))] ^= 1 << rng.randrange(8)
            junk = rng.randbytes(rng.choice([0, 1, 83, 84, 85, 100_000]))
            data = rng.choice([flipped, flipped + junk, right[: rng.randrange(len(right))], junk])
            with contextlib.suppress(OSError):
                while data:
                    data = data[caller.send(data[: rng.choice([1, 7, 1 << 20])]) :]
                caller.shutdown(socket.SHUT_WR)
            if rng.random() < 0.2:  # This makes closing send a reset.
                caller.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            else:
                assert rest_of(caller) in (b"", handshake.REFUSAL)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 1 << 20
    assert eventually(lambda: psutil.Process().num_fds() <= descriptors)
    assert_a_rank_gets_in(port)


def test_a_seeded_fuzz_of_what_callees_send():
    rng = random.Random(1)

    def answer():
        with contextlib.suppress(OSError), listener.accept()[0] as connection:
            start = rng.choice([b"", handshake.new_challenge()])
            connection.sendall(start + rng.randbytes(rng.choice([0, 5, 32, 64, 100_000])))
            connection.shutdown(socket.SHUT_WR)
            rest_of(connection)

    with switchboard.listen_at("127.0.0.1") as listener:
        for _ in range(300):
            (thread := threading.Thread(target=answer)).start()
            with pytest.raises(ConnectionError):
                dial(switchboard.address_of(listener), KEY, 7, "work", 60)
            thread.join()


def test_silent_callers_are_dropped_and_hold_nobody_up(port, monkeypatch):
    monkeypatch.setattr(switchboard, "_SECONDS_TO_PROVE", 600)
    with contextlib.ExitStack() as stack:
        silent = [
            stack.enter_context(socket.create_connection(port.address, 60)) for _ in range(300)
        ]
        assert_a_rank_gets_in(port)
        assert len(rest_of(silent[0])) == 32
        assert len(port._unproven) <= 256
        monkeypatch.setattr(switchboard, "_SECONDS_TO_PROVE", 0)
        assert len(rest_of(silent[-1])) == 32


@pytest.mark.parametrize("entry", [b"\x7f\xff\xff\xff", b"\0\0\0\2\xff\xfe", b"\0\0"])
def test_a_bad_entry_does_not_spoil_the_meeting(port, entry):
    (host := threading.Thread(target=host_meeting, args=[port, 1, time.time])).start()
    with dial(port.address, KEY, 0, MEETING, 60) as bad:
        bad.sendall(entry)
    with dial(port.address, KEY, 0, MEETING, 60) as good:
        good.sendall(b"\0\0\0\2[]")
        assert b'"entries": ["[]"]' in rest_of(good)
    host.join()
