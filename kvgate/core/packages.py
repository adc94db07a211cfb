"""Find another project's package without importing it."""

import importlib.util
import sys
from pathlib import Path

from kvgate.core.errors import CannotRun


def locate(package: str, source: str | None) -> Path:
    """Return the package's own folder, in a checkout, an unpacked wheel or an installation."""
    holder = f"the folder that holds {package}/"
    if source is not None:
        if not (Path(source) / package).is_dir():
            raise CannotRun(f"--source {source}: expected {holder}")
        return Path(source).absolute() / package
    if package in sys.modules:
        return Path(sys.modules[package].__path__[0])
    spec = importlib.util.find_spec(package)
    if spec is None or not spec.submodule_search_locations:
        raise CannotRun(f"{package} is not installed: give --source DIR, {holder}")
    return Path(spec.submodule_search_locations[0])
