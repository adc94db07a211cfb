"""List the files that a target loaded, and check that they came from its `--source`."""

import sys
import sysconfig
from pathlib import Path

_NOT_THE_TARGETS = {"kvgate", "torch", "triton", "numpy", "jax", "jaxlib", *sys.stdlib_module_names}
_USUAL_ROOTS = ("src", "python", "lib")  # where a checkout keeps its packages
_INSTALLED = Path(sysconfig.get_path("purelib")).resolve()


class Imports:
    """Tracks the files that a worker has imported or loaded since this object was created."""

    def __init__(self) -> None:
        self._before = set(sys.modules)

    def of(self, source: str | None) -> list[str]:
        """Return the files. Of an installed package outside `source`, list only the top file."""
        files = []
        for name in sys.modules.keys() - self._before:
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
            if isinstance(file, str) and name.partition(".")[0] not in _NOT_THE_TARGETS:
                path = Path(file).absolute()
                if "." not in name or _within(path, source) or not _within(path, _INSTALLED):
                    files.append(str(path))
        torch = sys.modules.get("torch")
        return sorted([*files, *(torch.ops.loaded_libraries if torch else ())])


def _within(path: Path, folder: str | Path | None) -> bool:
    if folder is None:
        return False
    linked = path.resolve().is_relative_to(Path(folder).resolve())
    return linked or path.is_relative_to(Path(folder).absolute())


def shadowed(source: str | None, loaded: list[str]) -> str | None:
    """Return a message if a package or module in `source` was loaded from somewhere else."""
    if not source:
        return None
    for path in map(Path, loaded):
        is_package = path.name == "__init__.py"
        top = path.parent if is_package else path
        if _within(path, source) or (top.parent / "__init__.py").exists():
            continue
        for root in (Path(source, folder) for folder in _USUAL_ROOTS):
            if (root / top.name).exists():
                return (
                    f"the source {source} was not used for {top.stem}, which was loaded from "
                    f"{top.parent}: give {root} as the source"
                )
    return None


def unused(source: str | None, loaded: list[str]) -> str | None:
    """Return a message if nothing at all was loaded from `source`."""
    if source is None or any(_within(Path(file), source) for file in loaded):
        return None
    some = ", ".join(sorted(loaded, key=lambda file: _within(Path(file), _INSTALLED))[:3])
    return f"the source {source} was not used: the target loaded {some or 'no file of its own'}"
