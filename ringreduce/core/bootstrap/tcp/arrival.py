"""Brings a rank from its launcher's invitation to the meeting, and hosts that on rank 0."""

import hmac
import json
import os
import secrets
import socket
import threading
import time
from contextlib import ExitStack

from ringreduce.core.bootstrap.tcp import addresses
from ringreduce.core.bootstrap.tcp.handshake import Address, WrongKey, dial, digest_of
from ringreduce.core.bootstrap.tcp.meeting import MEETING, Attendee, Patience, attend, host_meeting
from ringreduce.core.bootstrap.tcp.rendezvous import Directory, TcpRendezvous
from ringreduce.core.bootstrap.tcp.switchboard import (
    Switchboard,
    address_of,
    allow_more_descriptors,
    listen_at,
)
from ringreduce.core.bootstrap.tcp.torch_store import noticeboard_of
from ringreduce.core.errors import RingReduceError
from ringreduce.core.process.invitation import Invitation
from ringreduce.core.settings import Settings

_SECONDS_TO_CONNECT = 5
_SECONDS_BETWEEN_TRIES = 0.02


class Arrival:
    def __init__(self, invited: Invitation, settings: Settings) -> None:
        self._invited, self._settings = invited, settings
        self._secret = os.fsencode(settings.secret)
        self._patience = Patience(invited.rank, settings)
        self._noticeboard = noticeboard_of(invited)

    def meet_everyone(self) -> TcpRendezvous:
        invited = self._invited
        with ExitStack() as hosting, ExitStack() as on_failure:
            if invited.rank == 0 and not invited.by_ringrun:
                self._start_hosting(hosting)
            call = on_failure.enter_context(self._call_meeting())
            host = addresses.own_address(invited, self._settings.interface, call.getsockname()[0])
            listener = on_failure.enter_context(listen_at(host))
            own = Attendee(
                invited.size, socket.gethostname(), addresses.machine(), *address_of(listener)
            )
            everyone, salt = attend(call, invited.rank, own, self._patience)
            on_failure.pop_all()
        key = digest_of(salt, self._secret)
        directory = Directory(invited.rank, everyone, Switchboard(listener, key), key)
        return TcpRendezvous(directory, range(invited.size), "everyone")

    def _start_hosting(self, hosting: ExitStack) -> None:
        invited, token = self._invited, secrets.token_hex()
        listener = self._listen(0 if self._noticeboard else invited.port)
        key = digest_of(token, self._secret) if self._noticeboard else self._secret
        board = Switchboard(listener, key)
        hosting.callback(board.close)
        allow_more_descriptors(invited.size)
        # The port is freed before any rank goes on, since torch.distributed may want it next.
        arguments = board, invited.size, board.close
        threading.Thread(target=host_meeting, args=arguments, daemon=True).start()
        if self._noticeboard:
            self._noticeboard.post(json.dumps([*address_of(listener), token, _seal_of(key)]))

    def _listen(self, port: int) -> socket.socket:
        invited = self._invited
        while True:
            try:
                host = addresses.source_for(addresses.meeting_host(invited))
                if self._noticeboard:
                    host = addresses.own_address(invited, self._settings.interface, host)
                return listen_at(host, port)
            except socket.gaierror as error:  # A cluster may still be registering the name.
                self._pause(f"MASTER_ADDR, {invited.host}, is not known ({error}).")
            except OSError as error:
                raise RingReduceError(
                    f"{self._patience.who} cannot listen at {invited.host} port {port} ({error}). "
                    "Check that MASTER_ADDR is its host, that MASTER_PORT is free, and that no "
                    "other process has RANK=0."
                ) from None

    def _call_meeting(self) -> socket.socket:
        invited = self._invited
        while True:
            address = Address(invited.host, invited.port)
            try:
                address, key = self._whereabouts()
                return dial(address, key, invited.rank, MEETING, _SECONDS_TO_CONNECT)
            except OSError as error:
                if isinstance(error, WrongKey) and not self._noticeboard:
                    raise self._other_secret() from None
                host = "ringrun" if invited.by_ringrun else "rank 0"
                self._pause(
                    f"it cannot reach {host} at {address} ({error}). Check that it is running, and "
                    "that no firewall is between them."
                )

    def _whereabouts(self) -> tuple[Address, bytes]:
        if not self._noticeboard:
            return Address(addresses.meeting_host(self._invited), self._invited.port), self._secret
        if (notice := self._noticeboard.read()) is None:
            raise ConnectionError("it has not called init()")
        host, port, token, seal = json.loads(notice)
        key = digest_of(token, self._secret)
        if not hmac.compare_digest(seal, _seal_of(key)):
            raise self._other_secret()
        return Address(host, port), key

    def _pause(self, cause: str) -> None:
        self._patience.check(cause)
        time.sleep(_SECONDS_BETWEEN_TRIES)

    def _other_secret(self) -> RingReduceError:
        return RingReduceError(
            f"{self._patience.who} has another secret than the job at {self._invited.host} port "
            f"{self._invited.port}. Give all ranks the same RINGREDUCE_SECRET, and each job its "
            "own MASTER_PORT."
        )


def _seal_of(key: bytes) -> str:
    """This tells a wrong secret, which is an error, from an old notice, which is worth a wait."""
    return digest_of("seal", key).hex()
