"""NVIDIA's compute-sanitizer around a worker. What it logs during a case is that case's failure."""

import os
import re
import shutil
import time
from pathlib import Path

from kvgate.core.errors import CannotRun
from kvgate.core.verdict import Failure

# Each tool, and the code of what it finds.
TOOLS = {"memcheck": "out-of-bounds", "racecheck": "race", "synccheck": "race"}
# Otherwise tensors lie side by side in one allocation, and an overrun stays inside it.
ENVIRONMENT = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
_PREFIX = "========="
_SETTLING = 0.05  # seconds for the tool's own process to write what it was told
_MOST_LINES = 6


def program() -> str:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    found = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if not found:
        raise CannotRun("--sanitize needs compute-sanitizer, on the PATH or in $CUDA_HOME/bin")
    return found


class Sanitizer:
    def __init__(self, tool: str, log: Path) -> None:
        self._tool, self._log, self._read = tool, log, 0
        self.command = [program(), "--tool", tool, "--log-file", str(log), "--print-limit", "0"]
        self.command += ["--target-processes", "all", "--show-backtrace", "no"]
        self.command += ["--report-api-errors", "no"]
        log.touch()

    def failure(self) -> Failure | None:
        """The first report since the last call."""
        while self._log.stat().st_size != (size := self._size_in_a_moment()):
            continue
        with self._log.open(errors="replace") as log:
            log.seek(self._read)
            text, self._read = log.read(size - self._read), size
        lines = [line.removeprefix(_PREFIX).strip() for line in text.splitlines()]
        lines = [x for x in lines if x != "COMPUTE-SANITIZER" and "SUMMARY" not in x]
        report = "\n".join(lines).strip().partition("\n\n")[0].splitlines()[:_MOST_LINES]
        if not report:
            return None
        if not any(re.search(r"\bat \S+\+0x|\bat 0x", line) for line in report):
            raise CannotRun(f"compute-sanitizer says: {' '.join(report)}")
        place = re.search(r" in (?:\S*/)?(\S+:\d+)", "\n".join(report))
        message = "\n".join([f"compute-sanitizer: {report[0]}", *report[1:]])
        return Failure(TOOLS[self._tool], message, place[1] if place else "")

    def _size_in_a_moment(self) -> int:
        time.sleep(_SETTLING)
        return self._log.stat().st_size
