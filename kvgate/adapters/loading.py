"""Load the backend that a target names. This runs the user's code, so it belongs in a worker."""

import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from kvgate.adapters import registry
from kvgate.core.errors import CannotRun, located, unknown
from kvgate.engines import targets as engines
from kvgate.properties.operations import mismatch
from kvgate.properties.ops.attention.backend import Backend
from kvgate.properties.ops.attention.gate import gated
from kvgate.properties.spec.backend import BaseBackend
from kvgate.properties.spec.capabilities import BaseCapabilities


def load(target: str, source: str | None = None) -> Any:
    """Return the backend that a target names. `source` is the folder that --source gives."""
    with _loading(target):
        if registry.is_whole_engine(target):
            return engines.whole_engine(target, source)
        if backend := engines.by_name(target, source):
            return backend
        if backend := _from_file(target, source):
            return backend
    spec, package, _ = registry.names().get(target, registry.Named(target))
    where, _, name = spec.rpartition(":")
    if not where or not name:
        hint = ", or vllm/NAME, sglang/NAME, FILE.py:NAME, MODULE:NAME, FILE.so or FILE.json"
        raise CannotRun(unknown("target", target, registry.names()) + hint)
    if source and not registry.takes_source(target):
        raise CannotRun(f"--source does not apply to the target {target}")
    if source and not package:
        sys.path.insert(0, source)  # so that the target imports its kernels from there
    with _loading(target):
        found: object = _import(where, source)
        for part in name.split("."):
            if not hasattr(found, part):
                raise CannotRun(f"{where}: {unknown('target', part, _targets_in(found))}")
            found = getattr(found, part)
        found = gated(found) or found
        if isinstance(found, str) and (found in registry.names() or registry.is_file(found)):
            return load(found, source)
        if isinstance(found, type) and issubclass(found, BaseBackend):
            found = found(source) if package else found()  # type: ignore[call-arg]
        found = engines.by_class(found, source) or found
    if not isinstance(found, BaseBackend):
        raise CannotRun(
            f"{target} is not a kvgate.Backend or an engine's backend class, "
            "and not decorated with @kvgate.gate"
        )
    if not isinstance(getattr(found, "capabilities", None), BaseCapabilities):
        raise CannotRun(f"the capabilities of {target} are not a kvgate.Capabilities")
    return _taking_tensors(found)


def _from_file(target: str, source: str | None) -> Backend | None:
    """Load a shared library, or a solution or definition of FlashInfer-Bench."""
    if not registry.is_file(target):
        return None
    if source:
        raise CannotRun(f"--source does not apply to the target {target}")
    if not Path(target).is_file():
        raise CannotRun(f"{target}: no such file")
    if registry.is_solution(target):
        from kvgate.adapters.flashinfer_bench.solution import backend_in

        return backend_in(Path(target))
    from kvgate.adapters.shared_library import SharedLibrary

    return SharedLibrary(Path(target))


def _taking_tensors(backend: Any) -> Any:
    if getattr(backend.capabilities, "arrays", "torch") == "torch":
        return backend
    from kvgate.adapters.other_arrays import TakingTensors  # which loads torch

    if isinstance(backend, TakingTensors):
        return backend
    if problem := mismatch(backend):  # the wrapper would hide a misspelled method
        raise CannotRun(problem)
    return TakingTensors(backend)


@contextmanager
def _loading(target: str) -> Iterator[None]:
    """Turn whatever the user's code raises into an error of one line."""
    try:
        yield
    except (CannotRun, KeyboardInterrupt):
        raise
    except BaseException as error:  # sys.exit and pytest.skip raise no Exception
        if isinstance(error, ModuleNotFoundError) and (error.name or "").startswith("triton"):
            raise CannotRun(f"{target} needs Triton, which is not installed") from None
        extra = registry.names().get(target, registry.Named(target)).extra
        hint = f"; install kvgate[{extra}]" if extra and isinstance(error, ImportError) else ""
        raise CannotRun(f"cannot load {target}: {located(error)}{hint}") from None


def _import(where: str, source: str | None) -> ModuleType:
    def plainly() -> ModuleType:
        is_file = where.endswith(".py")
        return _import_file(Path(where), source) if is_file else importlib.import_module(where)

    if where.startswith("kvgate."):
        return plainly()
    return engines.importing_plugin(plainly, where, source)


def backend_of(given: object) -> Any:
    """Return a backend, given one, its class, a gated function or a target's name."""
    found = gated(given) or given
    if isinstance(found, str | Path):
        return _loaded_once(str(found))
    if isinstance(found, type) and issubclass(found, BaseBackend):
        found = found()
    if not isinstance(found, BaseBackend):
        raise TypeError(
            f"expected a kvgate.Backend, a gated function or a target's name, not {given!r}"
        )
    return _taking_tensors(found)


_loaded_once = cache(load)


def _targets_in(owner: object) -> list[str]:
    def is_target(x: object) -> bool:
        is_class = (
            isinstance(x, type) and issubclass(x, BaseBackend) and x not in (Backend, BaseBackend)
        )
        return is_class or isinstance(x, BaseBackend) or gated(x) is not None

    return [name for name, value in getattr(owner, "__dict__", {}).items() if is_target(value)]


def _import_file(path: Path, source: str | None) -> ModuleType:
    """Import a file so that it can import its siblings or its package. `source` comes first."""
    if not path.is_file():
        raise CannotRun(f"{path}: no such file")
    path = path.absolute()
    root, parts = path.parent, [path.stem]
    while (root / "__init__.py").exists() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    if str(root) not in sys.path:
        sys.path.insert(1 if source else 0, str(root))
    name = ".".join(parts)
    if len(parts) > 1:
        return importlib.import_module(name)
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"  # some other module has the name
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
