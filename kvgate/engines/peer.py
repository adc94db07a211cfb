"""Import another project's kernel files unedited, with no build."""

import importlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from kvgate.core import packages
from kvgate.core.errors import CannotRun, located

# Maps a module's name within its package to the attributes that replace the real module. A package
# that is listed, or that holds a listed module, is imported without running its `__init__.py`.
StandIns = dict[str, dict[str, Any]]


class Peer:
    """Another project whose functions an adapter calls.

    `versions` names the releases that the adapter was written for. `stand_ins` takes the package's
    folder and returns the modules to replace. Without it, the package is imported as it is.
    """

    def __init__(
        self, package: str, versions: str, stand_ins: Callable[[Path], StandIns] | None = None
    ) -> None:
        self.package, self._stand_ins = package, stand_ins
        self.written_for = f"this adapter was written for {versions}"

    def locate(self, source: str | None) -> Path:
        """Return the package's folder, in `source` or else where it is installed."""
        return packages.locate(self.package, source)

    def find(self, source: str | None, module: str, name: str) -> Any:
        """Import a function or a class. Raise CannotRun if it has moved, which is not a failure."""
        self.start(source)
        try:
            return getattr(self.module(module), name)
        except (ImportError, AttributeError, OSError) as error:
            where = f"{name} from {self.package}.{module}"
            raise CannotRun(f"cannot load {where}: {located(error)}; {self.written_for}") from None

    def call(self, function: Any, /, **arguments: Any) -> Any:
        """Call a function with keywords. Raise CannotRun if its signature has changed."""
        try:
            return function(**arguments)
        except TypeError:
            try:
                signature = inspect.signature(function)
                signature.bind_partial(**arguments)  # reports a renamed parameter by its old name
                signature.bind(**arguments)
            except TypeError as error:
                changed = f"the signature of {function.__name__} has changed"
                raise CannotRun(f"{changed} ({error}); {self.written_for}") from None
            raise

    def module(self, name: str) -> Any:
        """Import a module of the package, which must have been started."""
        return importlib.import_module(f"{self.package}.{name}")

    def start(self, source: str | None) -> None:
        """Make the package importable from `source`, and forget any other copy of it."""
        root = self.locate(source)
        if list(getattr(sys.modules.get(self.package), "__path__", ())) == [str(root)]:
            return
        for name in [name for name in sys.modules if name.split(".")[0] == self.package]:
            del sys.modules[name]
        if self._stand_ins is not None:
            for name, contents in self._stand_ins(root).items():
                vars(empty_package(f"{self.package}.{name}", root.parent)).update(contents)
        elif source is not None:
            sys.path.insert(0, str(root.parent))


def empty_package(name: str, folder: Path) -> ModuleType:
    """Import a package from `folder` without running its `__init__.py` or those above it."""
    if name not in sys.modules:
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(folder.joinpath(*name.split(".")))]
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(empty_package(parent, folder), child, sys.modules[name])
    return sys.modules[name]


def interpreted() -> bool:
    """Return whether Triton kernels run in the interpreter."""
    import triton

    return bool(triton.knobs.runtime.interpret)
