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
from rankwise.launch.attached.launched import LaunchedProcess

KEY = "rankwise/invitation"
_PASSWORD = 32
_INVITATION = struct.Struct(f"!H{_PASSWORD}s{_PASSWORD}s")  # port, caller's, then rank 0's
_KNOCK = struct.Struct(f"!{_PASSWORD}sI")  # the caller's password and rank
_RETRY_SECONDS = 0.05
_SECONDS_TO_ANSWER = 30


class NoMeeting(ConnectionError):
    """Rank 0, or torchrun's store, could not be reached."""


def open_store(process: LaunchedProcess, seconds: float) -> dist.Store:
    try:
        store: dist.Store = next(dist.rendezvous("env://", timeout=timedelta(seconds=seconds)))[0]
    except dist.DistError as error:
        raise _no_store(process, error) from None
    return store


def gather(process: LaunchedProcess, store: dist.Store, seconds: float) -> dict[int, socket.socket]:
    """On rank 0: a connection to each other rank that calls within this time."""
    deadline = time.monotonic() + seconds
    theirs, ours = secrets.token_bytes(_PASSWORD), secrets.token_bytes(_PASSWORD)
    joined: dict[int, socket.socket] = {}
    with ExitStack() as stack:
        listener = stack.enter_context(network.listen(process))
        selector = stack.enter_context(selectors.DefaultSelector())
        selector.register(listener, selectors.EVENT_READ)
        store.set(KEY, _INVITATION.pack(listener.getsockname()[1], theirs, ours).hex())
        stack.callback(store.delete_key, KEY)
        while len(joined) < process.size - 1 and time.monotonic() < deadline:
            # Callers are heard side by side, so that a silent stranger holds nobody up.
            for key, _ in selector.select(deadline - time.monotonic()):
                if key.data is None:
                    caller = stack.enter_context(listener.accept()[0])
                    selector.register(caller, selectors.EVENT_READ, (caller, bytearray()))
                    continue
                caller, knock = key.data
                if _read_more(caller, knock):
                    continue
                selector.unregister(caller)
                rank = _rank_of(knock, theirs)
                with caller, suppress(OSError):
                    if 0 < rank < process.size and rank not in joined:
                        caller.sendall(ours)
                        network.tune(caller, peer_always_reads=True)
                        joined[rank] = caller.dup()
    return joined


def join(process: LaunchedProcess, store: dist.Store, seconds: float) -> socket.socket:
    """On any other rank: a connection to rank 0."""
    deadline = time.monotonic() + seconds
    why_not = "it has not finished collecting, or was started without --rank-attach"
    # Polled, as a wait in the store cannot be interrupted. An invitation that fails may be left
    # from before torchrun restarted the job, and is then about to be replaced.
    while time.monotonic() < deadline:
        try:
            if store.check([KEY]):
                return _knock(process, bytes.fromhex(store.get(KEY).decode()))
        except dist.DistError as error:
            raise _no_store(process, error) from None
        except OSError as error:
            why_not = f"{error}. Rank 0 listens on a free port, which a firewall must let through"
        time.sleep(_RETRY_SECONDS)
    raise NoMeeting(f"{process} could not reach rank 0 in {seconds:g} s: {why_not}.")


def _knock(process: LaunchedProcess, invitation: bytes) -> socket.socket:
    port, ours, theirs = _INVITATION.unpack(invitation)
    address = network.address_of_rank_0(process), port
    with socket.create_connection(address, _SECONDS_TO_ANSWER) as connection:
        connection.sendall(_KNOCK.pack(ours, process.rank))
        answer = b""
        while len(answer) < _PASSWORD:
            more = connection.recv(_PASSWORD - len(answer))
            if not more:
                break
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


def _no_store(process: LaunchedProcess, error: Exception) -> NoMeeting:
    address, port = process.master
    return NoMeeting(
        f"{process} cannot reach torchrun's store at {address}:{port}, so the job has probably "
        f"ended on the machine of rank 0. Look at its output. ({str(error).splitlines()[0]})"
    )
