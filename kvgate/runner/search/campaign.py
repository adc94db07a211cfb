"""Save a fuzzing search on disk, so that the next search can resume it even after a kill.

corpus/        failing cases, which every run replays first
running/       each worker's case, saved before it runs
campaign.json  how far the search has come
"""

import shutil
from pathlib import Path
from typing import Any

import msgspec

from kvgate.core import jsonfile
from kvgate.core.atomic import write_atomically
from kvgate.properties.spec import casefile
from kvgate.properties.spec.case import BaseCase
from kvgate.runner.search.steering import Steering

VERSION = 2  # This version holds cases of version 4.


class State(msgspec.Struct, kw_only=True):
    version: int = VERSION
    search: str = msgspec.field(default="", name="subject")  # the target, seed and shard
    jobs: int = 0  # All the jobs with a lower number are done.
    edges: int = 0  # This many jobs of named edge cases are done.
    cases: int = 0
    steering: Steering = msgspec.field(default_factory=Steering)


def load(path: Path) -> State:
    def parse(content: Any) -> State:
        fields = jsonfile.versioned(content, "a campaign", VERSION)
        return casefile.convert(fields | {"version": VERSION}, State, old=fields["version"] < 2)

    return jsonfile.load(path, parse, mebibytes=64)


class Campaign:
    def __init__(self, out: Path, corpus: Path | None, search: str) -> None:
        self._file, self._running = out / "campaign.json", out / "running"
        self.corpus = corpus or out / "corpus"
        self._files: dict[BaseCase, Path] = {}
        self._running.mkdir(parents=True, exist_ok=True)
        saved = load(self._file) if self._file.exists() else None
        self.state = saved if saved and saved.search == search else State(search=search)
        # A case that was running when the last run was killed may have killed it.
        for path in self._running.glob("*.json"):
            self.keep(casefile.load(path), "running when a run was cut short", provisional=True)
        shutil.rmtree(self._running)
        self._files = {casefile.load(path): path for path in sorted(self.corpus.glob("*.json"))}
        self.replays = list(self._files)

    def starting(self, worker: int, case: BaseCase) -> None:
        write_atomically(self._running / f"{worker}.json", casefile.dumps(case).encode())

    def finished(self, worker: int) -> None:
        (self._running / f"{worker}.json").unlink(missing_ok=True)

    def keep(self, case: BaseCase, note: str, provisional: bool = False) -> None:
        """Add a case to the corpus. A provisional case stays until it passes or is shrunk."""
        write_atomically(self._path(case, provisional), casefile.dumps(case, note).encode())

    def dismiss(self, case: BaseCase) -> None:
        self._path(case, provisional=True).unlink(missing_ok=True)

    def _path(self, case: BaseCase, provisional: bool) -> Path:
        """Return the case's file. A case that is already in the corpus keeps its file's name."""
        if (saved := self._files.get(case)) and saved.name.startswith("unsorted-") == provisional:
            return saved
        name = casefile.filename(case)
        return self.corpus / (f"unsorted-{name}" if provisional else name)

    def save(self, unfinished_edges: int) -> None:
        """Save the progress. Jobs that may still be running do not count as done."""
        state = msgspec.structs.replace(self.state, edges=self.state.edges - unfinished_edges)
        write_atomically(self._file, casefile.encode(state))
