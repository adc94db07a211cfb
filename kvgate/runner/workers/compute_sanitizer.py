"""Run a worker under NVIDIA's compute-sanitizer. A report logged during a case fails that case."""

import os
import re
import shutil
import time
from pathlib import Path

from kvgate.core.errors import CannotRun
from kvgate.core.verdict import Failure

# The failure code for the reports of each tool.
TOOLS = {"memcheck": "out-of-bounds", "racecheck": "race", "synccheck": "race"}
# Torch's caching allocator puts many tensors in one allocation, which would hide an overrun.
ENVIRONMENT = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
_PREFIX = "========="
_LOG_DELAY = 0.05  # seconds for the tool's own process to write its log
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
        """Return the first report that was logged since the last call."""
        size = -1
        while size != self._log.stat().st_size:  # Wait until the log stops growing.
            size = self._log.stat().st_size
            time.sleep(_LOG_DELAY)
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
