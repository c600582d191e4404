"""`python -m MODULE`, forked from a server that has imported torch, which takes seconds.

The fork has its own arguments, environment, folder and output, and ends as an interpreter does.
The server imports nothing of this project, so each fork loads rankwise as a new process would.
"""

import atexit
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress

PRELOADED = ["pytest", "numpy.random", "torch", "torch._dynamo", "torch.distributed.tensor"]
# The server has read these already, so a fork cannot be given other values.
READ_AT_START = ("PYTHON", "PYTORCH", "TORCH", "CUDA", "OMP", "MKL", "LD_", "LC_", "LANG")


class WarmPython:
    """Starts the server, and has it run one module at a time."""

    def __init__(self, environment):
        self._environment = environment
        self._socket, theirs = socket.socketpair()
        self._replies = self._socket.makefile()
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-m", __name__],
                stdin=theirs,
                stdout=subprocess.DEVNULL,
                env=environment,
            )
        atexit.register(self.close)

    def can_run_in(self, environment):
        return _read_at_start(environment) == _read_at_start(self._environment)

    def run(self, module, arguments, folder, environment, timeout):
        """Return the exit status, and all that was written to stdout and stderr."""
        request = json.dumps([module, list(map(str, arguments)), str(folder), environment])
        output, theirs = os.pipe()
        socket.send_fds(self._socket, [b"."], [theirs])
        os.close(theirs)
        self._socket.sendall(f"{request}\n".encode())
        pid = int(self._replies.readline())
        try:
            # This ends when no descendant holds the pipe, so one that is left behind is noticed.
            text = subprocess.check_output(
                "cat", stdin=output, timeout=timeout, encoding="utf-8", errors="replace"
            )
        except BaseException as error:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            if isinstance(error, subprocess.TimeoutExpired):
                said = (error.output or b"").decode(errors="replace")
                raise TimeoutError(f"{module} hung after this:\n{said[-2000:]}") from None
            raise
        finally:
            os.close(output)
            status = self._replies.readline()
        return int(status), text

    def close(self):
        self._socket.shutdown(socket.SHUT_WR)
        self._server.wait()
        self._replies.close()
        self._socket.close()


def _read_at_start(environment):
    return {name: value for name, value in environment.items() if name.startswith(READ_AT_START)}


def _fork_on_request():
    """Return only in a fork, with its output's descriptor and its request."""
    with socket.socket(fileno=os.dup(0)) as control, control.makefile() as requests:
        while fds := socket.recv_fds(control, 1, 1)[1]:
            request = json.loads(requests.readline())
            pid = os.fork()
            if pid == 0:
                return fds[0], *request
            os.close(fds[0])
            control.sendall(b"%d\n" % pid)
            control.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _become(output, module, arguments, folder, environment):
    nothing = os.open(os.devnull, os.O_RDONLY)
    for source, target in ((nothing, 0), (output, 1), (output, 2)):
        os.dup2(source, target)
    os.close(nothing)
    os.close(output)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None  # it was chosen by the server's TMPDIR
    sys.path[0] = os.getcwd()
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    # A collection writes to every object that it visits, which would copy the heap in each fork.
    gc.freeze()
    gc.enable()
    _become(*_fork_on_request())
