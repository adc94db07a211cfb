"""Start a serving engine, even one that was never built or installed."""

import importlib
import importlib.metadata
import importlib.util
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch

from kvgate.core import posing
from kvgate.core.errors import CannotRun, located
from kvgate.engines.blanks import Blanks
from kvgate.engines.peer import Peer, interpreted

# The oldest release that works, for each package of the extra `engines`.
OLDEST_THAT_WORKS = {
    "openai": "2",
    "pillow": "10",
    "psutil": "6",
    "pydantic": "2.12",
    "transformers": "5.18",
}
_EXTRA_MODULES = ("openai", "PIL", "psutil", "pydantic", "transformers")
_BROUGHT_BY_EXTRA = ("huggingface_hub", "tqdm", "yaml")  # as dependencies of transformers

Found = TypeVar("Found")


class Engine(Peer, ABC):
    """vLLM or SGLang. A process starts each once, and every target of that engine shares it.

    `start` imports little, so a kernel file that needs little of the engine loads quickly and
    without the extra `engines`. `start_with_layers` goes on to import most of the engine.
    """

    label: str  # names the engine in messages
    unused: str  # the packages that the engine imports, but that its kernels and layers never call
    root: Path
    posed: str | None = None  # the GPU that the engine is told it has, or None on a real GPU
    is_guess: bool  # whether kvgate chose that GPU, because --arch named none
    device: torch.device
    _is_started = False

    def start(self, source: str | None, default_gpu: str = "sm90") -> None:
        """Start the engine. Without a GPU, pose as the one that --arch names, or `default_gpu`."""
        root, imported = self.locate(source), sys.modules.get(self.package)
        if imported is not None and list(imported.__path__) != [str(root)]:
            raise CannotRun(f"this process has already imported another {self.package} than {root}")
        if self._is_started:
            if posing.ASKED.get() and posing.arch() != self.posed:
                raise CannotRun(f"this process has already started {self.label} for another GPU")
            return
        self.root, self.device = root, torch.device("cpu")
        self.is_guess = posing.ASKED.get() is None
        if interpreted() or not self.is_guess or not torch.cuda.is_available():
            self.posed = posing.arch(default_gpu)
        else:
            self.device = torch.device("cuda", torch.cuda.current_device())
        if source is not None:
            sys.path.insert(0, str(root.parent))
        with self.importing():
            # transformers looks for its optional packages once, and must not find their blanks.
            if importlib.util.find_spec("transformers"):
                importlib.import_module("transformers")
            self.blanks = Blanks([*self.unused.split(), *_EXTRA_MODULES, *_BROUGHT_BY_EXTRA])
            self._set_up()
        self._is_started = True

    @abstractmethod
    def _set_up(self) -> None:
        """Import the engine's package, and tell it which GPU it has."""

    @abstractmethod
    def _import_layers(self) -> None: ...

    def find(self, source: str | None, module: str, name: str) -> Any:
        self.start(source)
        with self.importing():
            self.module(module)
        return super().find(source, module, name)

    @contextmanager
    def importing(self) -> Iterator[None]:
        """Turn an error in the engine's imports into CannotRun, with its likely cause.

        Versions are compared only after a failure, since an older engine runs with older packages.
        """
        try:
            yield
        except CannotRun:
            raise
        except Exception as error:
            cause = self.written_for
            if unmet := "; ".join(_unmet_requirements()):
                cause = f"{unmet}: run `pip install -U 'kvgate[engines]'`"
            raise CannotRun(f"cannot load {self.label}: {located(error)}; {cause}") from None

    def with_blanks_for_missing(self, do_import: Callable[[], Found]) -> Found:
        """Import a backend. Without a GPU, each package that it lacks becomes a blank.

        A backend often imports a GPU's library that only some of its kernels need. If a step then
        calls that library, the run exits 2.
        """
        with self.importing():
            while True:
                try:
                    return do_import()
                except ModuleNotFoundError as error:
                    name = error.name or "."
                    if not self.posed or "." in name or name in self.blanks.served:
                        raise
                    sys.modules.pop(name, None)
                    self.blanks.force(name)

    def start_with_layers(self, source: str | None, default_gpu: str = "sm90") -> None:
        """Start the engine and import its attention layers, which need the extra `engines`."""
        with self.importing():
            for name in (*_EXTRA_MODULES, "transformers.configuration_utils"):
                if isinstance(importlib.import_module(name).__loader__, Blanks):
                    raise ModuleNotFoundError(f"No module named {name!r}")
        self.start(source, default_gpu)
        with self.importing():
            self._import_layers()

    def replaced_parts(self) -> list[str]:
        """Return what has been stood in for so far, in the words that a result shows."""
        parts = [f"the GPU of {self.label}, posed as {self.posed}"] if self.posed else []
        if unused := sorted(name for name in self.blanks.served if "." not in name):
            parts.append(f"modules that go unused, by blanks: {', '.join(unused)}")
        return parts


def _unmet_requirements() -> Iterator[str]:
    for package, oldest in OLDEST_THAT_WORKS.items():
        try:
            installed = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            yield f"{package} is not installed"
        else:
            if release(installed) < release(oldest):
                yield f"{package} {installed} is older than {oldest}, which kvgate needs"


def release(version: str) -> tuple[int, ...]:
    """Return a version's first two numbers, such as (0, 35) for "0.35.1rc2"."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
