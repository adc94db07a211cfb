"""What a search keeps on disk, so that the next one goes on from it however this one ends.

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

VERSION = 2  # Its cases are those of version 4.


class State(msgspec.Struct, kw_only=True):
    version: int = VERSION
    search: str = msgspec.field(default="", name="subject")  # its target, seed and shard
    jobs: int = 0  # the next one's number; all before it are done
    edges: int = 0  # likewise, of the jobs of named edges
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
        # What was running when a run was killed may be what killed it.
        for path in self._running.glob("*.json"):
            self.keep(casefile.load(path), "running when a run was cut short", trial=True)
        shutil.rmtree(self._running)
        self._files = {casefile.load(path): path for path in sorted(self.corpus.glob("*.json"))}
        self.replays = list(self._files)

    def starting(self, worker: int, case: BaseCase) -> None:
        write_atomically(self._running / f"{worker}.json", casefile.dumps(case).encode())

    def finished(self, worker: int) -> None:
        (self._running / f"{worker}.json").unlink(missing_ok=True)

    def keep(self, case: BaseCase, note: str, trial: bool = False) -> None:
        """A case on trial stays only until it has passed, or has been shrunk."""
        write_atomically(self._path(case, trial), casefile.dumps(case, note).encode())

    def dismiss(self, case: BaseCase) -> None:
        self._path(case, trial=True).unlink(missing_ok=True)

    def _path(self, case: BaseCase, trial: bool) -> Path:
        """An older release may have saved the case under another name, which it then keeps."""
        if (saved := self._files.get(case)) and saved.name.startswith("unsorted-") == trial:
            return saved
        name = casefile.filename(case)
        return self.corpus / (f"unsorted-{name}" if trial else name)

    def save(self, unfinished_edges: int) -> None:
        """Jobs that may be under way are left to be done again."""
        state = msgspec.structs.replace(self.state, edges=self.state.edges - unfinished_edges)
        write_atomically(self._file, casefile.encode(state))
