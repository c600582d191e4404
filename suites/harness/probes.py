"""Lets a ranked test wait until the supervisor has probed its ranks, however busy the machine."""

import time

from rankwise.rank.process import RankProcess

# Two answers in a row prove a deadlock, and by the third the supervisor has had time to rule.
ENOUGH = 3
# Longer than the supervisor waits for running ranks, once it believes in a deadlock.
A_WHILE = 0.8


class Probes:
    """Each rank's answers to probes, in files that all ranks read."""

    def __init__(self, folder, rank, monkeypatch):
        self._folder, self._rank = folder, rank
        status_of = RankProcess.status_of

        def status_noted(*arguments):
            status = status_of(*arguments)
            with (folder / f"answers-{rank}").open("a") as file:
                file.write("w" if status.waits else "r")
            return status

        monkeypatch.setattr(RankProcess, "status_of", status_noted)

    def answers(self, rank):
        """A letter for each: the rank was (w)aiting or (r)unning."""
        file = self._folder / f"answers-{rank}"
        return file.read_text() if file.exists() else ""

    def found_waiting(self, *ranks):
        return all(self.answers(rank).endswith("w" * ENOUGH) for rank in ranks)

    def until_probed(self):
        """Yield until this rank has answered enough probes from now on."""
        before = len(self.answers(self._rank))
        while len(self.answers(self._rank)) < before + ENOUGH:
            yield

    def keep_waiting(self, *ranks):
        """Do nothing until the supervisor has seen these ranks wait, and this one run."""
        while not self.found_waiting(*ranks):
            time.sleep(0.02)
        for _ in self.until_probed():
            time.sleep(0.02)
        time.sleep(A_WHILE)


class Turns:
    """Thread ranks need no probe: while one sleeps, the others run until they wait."""

    def keep_waiting(self, *ranks):
        time.sleep(A_WHILE)
