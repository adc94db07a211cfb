"""Blank modules, which let an engine import the packages and libraries that it lacks here."""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

from kvgate.core.errors import CannotRun, located


@contextmanager
def refusing_missing_libraries() -> Iterator[None]:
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
            raise _refusal(type(error.obj)) from None
        raise
    except NotImplementedError as error:
        if "with arguments from the 'CPU' backend" in str(error):  # torch's own message
            raise CannotRun(f"the target needs a GPU: {located(error)}") from None
        raise


def _refusal(blank: Any) -> CannotRun:
    return CannotRun(
        f"the target uses {blank.blank_for}, from a module that is not installed or cannot load"
    )


def _is_importing() -> bool:
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return "importlib._bootstrap" in modules


class _BlankClass(type):
    """A class that takes the place of any class, function or constant of a blank module."""

    blank_for: str  # the full name of the object that the class replaces

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _blank_class(f"{cls.blank_for}.{name}")

    def __getitem__(cls, _: object) -> Any:
        return cls

    def __iter__(cls) -> Iterator[Any]:
        """Refuse, since Python would otherwise take items from `__getitem__` for ever."""
        raise _refusal(cls)

    def __get_pydantic_core_schema__(cls, *_: object) -> dict[str, str]:
        return {"type": "any"}


def _blank_class(full_name: str) -> type:
    """Return a blank that may be called during an import, and raises CannotRun if called later."""

    def initialise(self: object, *args: Any, **kwargs: Any) -> None:
        if not _is_importing():
            raise _refusal(type(self))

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


class BlankModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, _blank_class(f"{self.__name__}.{name}"))
        return getattr(self, name)


class Blanks(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """An import hook that serves a blank for each named package that is not installed."""

    def __init__(self, names: Iterable[str]) -> None:
        self._missing = {name for name in names if importlib.util.find_spec(name) is None}
        self.served: set[str] = set()
        sys.meta_path.insert(0, self)

    def force(self, *names: str) -> None:
        """Serve blanks for modules that exist but cannot load, such as compiled ones."""
        self._missing.update(names)

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if any(name == each or name.startswith(f"{each}.") for each in self._missing):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        if spec.name in self._missing:
            self.served.add(spec.name)
        return BlankModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass
