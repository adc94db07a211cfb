"""Import another project's kernel files unedited, with no build and without its initialisers."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from kvgate.core import packages, posing
from kvgate.core.errors import CannotRun

# By name below the package: what to find there in place of the real module. A package that is
# listed, or is above one that is, loses only its `__init__.py`.
StandIns = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Peer:
    package: str
    versions: str  # those that the adapters were written for
    stand_ins: Callable[[Path], StandIns] | None = None  # None: import it as it is

    @property
    def known(self) -> str:
        return f"this adapter was written for {self.versions}"

    def locate(self, source: str | None) -> Path:
        """The package's own folder: in a checkout, an unpacked wheel or an installation."""
        return packages.locate(self.package, source)

    def find(self, source: str | None, module: str, name: str) -> Any:
        """A function or class. One that has moved is no kernel's fault."""
        root = self.locate(source)
        try:
            self._install(root)
            return getattr(importlib.import_module(f"{self.package}.{module}"), name)
        except (ImportError, AttributeError, OSError) as error:
            where = f"{self.package}.{module}"
            raise CannotRun(f"cannot load {name} from {where}: {error}; {self.known}") from None

    def call(self, function: Any, /, **arguments: Any) -> Any:
        """Call by name, so that a changed signature is told apart from a kernel that raises."""
        try:
            return function(**arguments)
        except TypeError:
            try:
                signature = inspect.signature(function)
                signature.bind_partial(**arguments)  # a renamed parameter, by its old name
                signature.bind(**arguments)
            except TypeError as error:
                changed = f"the signature of {function.__name__} has changed"
                raise CannotRun(f"{changed} ({error}); {self.known}") from None
            raise

    def _install(self, root: Path) -> None:
        if list(getattr(sys.modules.get(self.package), "__path__", ())) == [str(root)]:
            return
        for name in [name for name in sys.modules if name.split(".")[0] == self.package]:
            del sys.modules[name]
        if self.stand_ins is None:
            spec = importlib.util.find_spec(self.package)
            if spec is None or list(spec.submodule_search_locations or ()) != [str(root)]:
                sys.path.insert(0, str(root.parent))
            return
        for name, contents in self.stand_ins(root).items():
            empty_package(f"{self.package}.{name}", root.parent).__dict__.update(contents)


def empty_package(name: str, holder: Path) -> ModuleType:
    """A package in the folder `holder`, without its `__init__.py` unless that has run."""
    if name not in sys.modules:
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(holder.joinpath(*name.split(".")))]
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(empty_package(parent, holder), child, sys.modules[name])
    return sys.modules[name]


def interpreted() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)


def capability() -> tuple[int, int]:
    """Unless --arch says otherwise, the interpreter takes the code paths of an H100."""
    return posing.capability(posing.arch()) if interpreted() else torch.cuda.get_device_capability()
