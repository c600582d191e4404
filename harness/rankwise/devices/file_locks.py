"""Locks shared by all the users of a machine, which the kernel frees when their holder dies."""

import contextlib
import fcntl
import os
import tempfile
from pathlib import Path


class FileLock:
    """An open lock file. Closing it gives the lock up."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            _create(path)
        # Read access is enough to lock. Linux refuses O_CREAT on another user's file in /tmp.
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
        _open_locks.add(self)

    def wait(self) -> None:
        """Block until the lock is this one's alone."""
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)

    def take(self, *, exclusive: bool) -> bool:
        """Take the lock if that needs no waiting."""
        mode = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
        try:
            fcntl.flock(self._descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    @property
    def is_open(self) -> bool:
        return self in _open_locks

    def close(self) -> None:
        if self.is_open:
            # Closing alone frees nothing while a new child still has its copy of the descriptor.
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            self._forget()

    def _forget(self) -> None:
        _open_locks.remove(self)
        os.close(self._descriptor)


_open_locks: set[FileLock] = set()


def _leave_locks_to_parent() -> None:
    """A child's copy of a descriptor would hold the lock after the parent was killed."""
    for lock in list(_open_locks):
        lock._forget()


os.register_at_fork(after_in_child=_leave_locks_to_parent)


def make_folder(folder: Path) -> None:
    """Make a folder that every user can add lock files to, unless it exists."""
    if folder.is_dir():
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    # It appears whole, by a rename, so that nobody meets it with the permissions of our umask.
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        draft.chmod(0o1777)
        # A rival's rename would replace a folder that is empty.
        (draft / "README").write_text("Lock files through which rankwise leases GPUs.\n")
        try:
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise


def _create(path: Path) -> None:
    with tempfile.NamedTemporaryFile(dir=path.parent) as draft:
        os.fchmod(draft.fileno(), 0o644)
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)
