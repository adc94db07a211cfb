"""kvgate's own Triton backend, loaded from a copy of its source with some text changed."""

import importlib
import importlib.abc
import importlib.util
import sys
from pathlib import Path

import kvgate
from kvgate.properties import operations

PACKAGE = Path(kvgate.__file__).parent
KERNELS = PACKAGE / "kernels"


def replaced(file, *pairs):
    """A kernel file's source after replacing each (old, new). Old must be there exactly once."""
    source = (KERNELS / file).read_text()
    for old, new in pairs:
        assert source.count(old) == 1, f"{file} has {source.count(old)} of: {old}"
        source = source.replace(old, new)
    return {file: source}


class _Copy(importlib.abc.MetaPathFinder, importlib.abc.SourceLoader):
    """A package that exists only in memory."""

    def __init__(self, files):
        self.name = f"edited_{len(sys.meta_path)}"
        self.files = {"__init__.py": "", **files}

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] == self.name:
            return importlib.util.spec_from_loader(name, self)

    def get_filename(self, name):
        return f"{self.name}/{name.partition('.')[2] or '__init__'}.py"

    def get_data(self, path):
        return self.files[Path(path).name].replace("kvgate.kernels", self.name).encode()


class Edited(kvgate.Backend):
    def sources(self):
        raise NotImplementedError

    def __init__(self):
        files = {path.name: path.read_text() for path in KERNELS.glob("*.py")} | self.sources()
        copy = _Copy(files | {"adapter.py": (PACKAGE / "adapters/own_triton.py").read_text()})
        sys.meta_path.insert(0, copy)
        self.backend = importlib.import_module(f"{copy.name}.adapter").Triton()
        self.capabilities = self.backend.capabilities
        for method in (each.method for each in operations.declarable_in(self.capabilities)):
            setattr(self, method, getattr(self.backend, method))
