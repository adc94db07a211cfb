"""Import a whole engine that was never built or installed, with blanks for what goes unused."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.metadata
import importlib.util
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from kvgate.core.errors import CannotRun, described, located
from kvgate.core.packages import locate

# The oldest release of each package of the extra `engines` that both engines were started with.
OLDEST_THAT_WORKS = {
    "openai": "2",
    "pillow": "10",
    "psutil": "6",
    "pydantic": "2.12",
    "transformers": "5.18",
}


def require(engine: str, *modules: str) -> None:
    """Import what an engine really needs, before any blank could mislead those modules."""
    for name in modules:
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise CannotRun(
                f"{engine}'s classes need {name}, which cannot be imported ({described(error)}): "
                "install kvgate[engines]"
            ) from None


@contextmanager
def starting(engine: str, written_for: str) -> Iterator[None]:
    """Turn an error of the engine's import into CannotRun, and name a package that is too old.

    Versions are compared only after a failure, since an older engine runs with older packages.
    """
    try:
        yield
    except CannotRun:
        raise
    except Exception as error:
        cause = written_for
        if too_old := _too_old():
            cause = f"{'; '.join(too_old)}: upgrade with `pip install -U 'kvgate[engines]'`"
        raise CannotRun(f"cannot start {engine}: {located(error)}; {cause}") from None


def _too_old() -> list[str]:
    found = []
    for package, oldest in OLDEST_THAT_WORKS.items():
        with suppress(importlib.metadata.PackageNotFoundError):
            installed = importlib.metadata.version(package)
            if release(installed) < release(oldest):
                found.append(f"{package} {installed} is older than {oldest}, which kvgate needs")
    return found


def release(version: str) -> tuple[int, ...]:
    """Returns (0, 35) for "0.35.1rc2"."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def put_on_path(package: str, source: str | None) -> Path:
    """Make `import package` find the one in `source`, or the installed one. Returns its folder."""
    root = locate(package, source)
    if package in sys.modules and list(getattr(sys.modules[package], "__path__", ())) != [
        str(root)
    ]:
        raise CannotRun(f"this process has already imported another {package} than {root}")
    if source is not None:
        sys.path.insert(0, str(root.parent))
    return root


@contextmanager
def needing_no_missing_library() -> Iterator[None]:
    """Raise CannotRun if the code inside calls a compiled operation that is not loaded here."""
    try:
        yield
    except AttributeError as error:
        if isinstance(error.obj, type(torch.ops.aten)):
            raise CannotRun(
                f"the target calls the compiled operation {error.obj.name}::{error.name}, which is "
                "not loaded here; that needs a library built for this torch, and its device"
            ) from None
        if isinstance(type(error.obj), _BlankClass):
            raise _lacking(type(error.obj)) from None
        raise
    except NotImplementedError as error:
        if "with arguments from the 'CPU' backend" in str(error):  # in torch's words
            raise CannotRun(f"the target needs a GPU: {located(error)}") from None
        raise


def _lacking(blank: Any) -> CannotRun:
    return CannotRun(
        f"the target uses {blank.blank_for}, from a module that is not installed or cannot load"
    )


def _is_importing() -> bool:
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return "importlib._bootstrap" in modules


class _BlankClass(type):
    """Stands for any class, function or constant of a blank module."""

    blank_for: str  # the full name of what it stands for

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _blank_class(f"{cls.blank_for}.{name}")

    def __getitem__(cls, _: object) -> Any:
        return cls

    def __get_pydantic_core_schema__(cls, *_: object) -> dict[str, str]:
        return {"type": "any"}


def _blank_class(full_name: str) -> type:
    """A blank lets modules be imported. A call at any other time would do nothing, so it raises."""

    def initialise(self: object, *args: Any, **kwargs: Any) -> None:
        if not _is_importing():
            raise _lacking(type(self))

    def call(self: object, *args: Any, **kwargs: Any) -> Any:
        initialise(self)
        return args[0] if len(args) == 1 and callable(args[0]) else self  # as a decorator would

    members = {
        "blank_for": full_name,
        "__init__": initialise,
        "__init_subclass__": classmethod(lambda cls, **kwargs: None),
        "__call__": call,
    }
    return _BlankClass(full_name.rpartition(".")[2], (), members)


class _BlankModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, _blank_class(f"{self.__name__}.{name}"))
        return getattr(self, name)


class Blanks(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Once made, it serves each of these modules that is not installed, and their submodules."""

    def __init__(self, names: Iterable[str]) -> None:
        self._missing = {name for name in names if importlib.util.find_spec(name) is None}
        self.served: set[str] = set()
        sys.meta_path.insert(0, self)

    def also(self, *names: str) -> None:
        """Serve these even if they exist, such as compiled modules that cannot load."""
        self._missing.update(names)

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if any(name == each or name.startswith(f"{each}.") for each in self._missing):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        if spec.name in self._missing:
            self.served.add(spec.name)
        return _BlankModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass
