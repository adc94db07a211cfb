"""Time a process so that a busy machine is not taken for a hang."""

import time
from contextlib import suppress
from pathlib import Path


class Stopwatch:
    """Counts the time in which a process runs or sleeps, and not the time it waits for a core.

    Only Linux tells how long a process has waited. Elsewhere, all the time counts.
    """

    def __init__(self, pid: int) -> None:
        self._statistics, self._waited = Path(f"/proc/{pid}/schedstat"), 0.0
        self._start = self._now()

    def seconds(self) -> float:
        return self._now() - self._start

    def _now(self) -> float:
        with suppress(OSError):  # Once the process has ended, the last reading is kept.
            self._waited = int(self._statistics.read_bytes().split()[1]) / 1e9
        return time.monotonic() - self._waited
