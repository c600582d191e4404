"""Connects every launched process to that of rank 0.

What they then send is pickled, so each side first shows a password from torchrun's store.
"""

import hmac
import secrets
import selectors
import socket
import struct
import time
from contextlib import ExitStack, suppress
from datetime import timedelta

import torch.distributed as dist

from rankwise.launch.attached import network
from rankwise.launch.attached.seat import Seat

KEY = "rankwise/invitation"
_PASSWORD = 32
_INVITATION = struct.Struct(f"!H{_PASSWORD}s{_PASSWORD}s")  # port, caller's, then rank 0's
_KNOCK = struct.Struct(f"!{_PASSWORD}sI")  # the caller's password and rank
_RETRY_SECONDS = 0.05
_SECONDS_TO_ANSWER = 30


class NoMeeting(ConnectionError):
    """Rank 0, or torchrun's store, could not be reached."""


def open_store(seat: Seat, seconds: float) -> dist.Store:
    try:
        store: dist.Store = next(dist.rendezvous("env://", timeout=timedelta(seconds=seconds)))[0]
    except dist.DistError as error:
        raise _no_store(seat, error) from None
    return store


def gather(seat: Seat, store: dist.Store, seconds: float) -> dict[int, socket.socket]:
    """On rank 0: a connection to each other rank that calls within this time."""
    deadline = time.monotonic() + seconds
    theirs, ours = secrets.token_bytes(_PASSWORD), secrets.token_bytes(_PASSWORD)
    joined: dict[int, socket.socket] = {}
    with ExitStack() as stack:
        listener = stack.enter_context(network.listen(seat))
        selector = stack.enter_context(selectors.DefaultSelector())
        selector.register(listener, selectors.EVENT_READ)
        store.set(KEY, _INVITATION.pack(listener.getsockname()[1], theirs, ours).hex())
        stack.callback(store.delete_key, KEY)
        while len(joined) < seat.size - 1 and (left := deadline - time.monotonic()) > 0:
            # Callers are heard side by side, so that a silent stranger holds nobody up.
            for key, _ in selector.select(left):
                if key.data is None:
                    caller = stack.enter_context(listener.accept()[0])
                    selector.register(caller, selectors.EVENT_READ, (caller, bytearray()))
                    continue
                caller, knock = key.data
                if _read_more(caller, knock):
                    continue
                selector.unregister(caller)
                with caller, suppress(OSError):
                    if 0 < (rank := _rank_of(knock, theirs)) < seat.size and rank not in joined:
                        caller.sendall(ours)
                        network.tune(caller, peer_always_reads=True)
                        joined[rank] = caller.dup()
    return joined


def join(seat: Seat, store: dist.Store, seconds: float) -> socket.socket:
    """On any other rank: a connection to rank 0."""
    deadline = time.monotonic() + seconds
    obstacle = "it has not finished collecting, or was started without --rank-attach"
    # Polled, as a wait in the store cannot be interrupted. An invitation that fails may be left
    # from before torchrun restarted the job, and is then about to be replaced.
    while time.monotonic() < deadline:
        try:
            if store.check([KEY]):
                return _knock(seat, bytes.fromhex(store.get(KEY).decode()))
        except dist.DistError as error:
            raise _no_store(seat, error) from None
        except OSError as error:
            obstacle = f"{error}. Rank 0 listens on a free port, which a firewall must let through"
        time.sleep(_RETRY_SECONDS)
    raise NoMeeting(f"{seat} could not reach rank 0 in {seconds:g} s: {obstacle}.")


def _knock(seat: Seat, invitation: bytes) -> socket.socket:
    port, ours, theirs = _INVITATION.unpack(invitation)
    address = network.address_of_rank_0(seat), port
    with socket.create_connection(address, _SECONDS_TO_ANSWER) as connection:
        connection.sendall(_KNOCK.pack(ours, seat.rank))
        answer = b""
        while len(answer) < _PASSWORD and (more := connection.recv(_PASSWORD - len(answer))):
            answer += more
        if not hmac.compare_digest(answer, theirs):
            raise ConnectionError(f"port {port} of {address[0]} did not answer as rank 0")
        network.tune(connection, peer_always_reads=False)
        return connection.dup()


def _read_more(caller: socket.socket, knock: bytearray) -> bool:
    """Returns whether yet more is to come."""
    try:
        data = caller.recv(_KNOCK.size - len(knock))
    except OSError:
        return False
    knock += data
    return bool(data) and len(knock) < _KNOCK.size


def _rank_of(knock: bytearray, password: bytes) -> int:
    """0 for a stranger."""
    shown, rank = _KNOCK.unpack(knock) if len(knock) == _KNOCK.size else (b"", 0)
    return rank if hmac.compare_digest(shown, password) else 0


def _no_store(seat: Seat, error: Exception) -> NoMeeting:
    host, port = seat.master
    return NoMeeting(
        f"{seat} cannot reach torchrun's store at {host}:{port}, so the job has probably ended on "
        f"the machine of rank 0. Look at its output. ({str(error).splitlines()[0]})"
    )
