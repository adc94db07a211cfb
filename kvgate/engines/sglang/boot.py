"""Import SGLang without a build, and without a GPU tell it which one it has."""

import importlib
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvgate.core import posing
from kvgate.core.errors import CannotRun
from kvgate.core.gpus import GPUS
from kvgate.engines.imports import Blanks, put_on_path, require, starting
from kvgate.engines.peer import interpreted

# SGLang imports these on the way to attention, and attention never uses them.
_UNUSED = (
    "aiohttp",
    "blake3",
    "compressed_tensors",
    "dill",
    "einops",
    "fastapi",
    "gguf",
    "jsonschema",
    "meteorjson",
    "partial_json_parser",
    "psutil",
    "pybase64",
    "referencing",
    "requests",
    "sentencepiece",
    "torchvision",
    "tvm_ffi",
    "urllib3",
    "uvicorn",
    "zmq",
)
# SGLang uses these if it finds them. Without a GPU they fail to import, in ways it does not expect.
_OPTIONAL = ("aiter", "vllm")

_stand_ins: dict[tuple[Path, str | None], list[str]] = {}  # by package folder and posed GPU


def start(source: str | None) -> list[str]:
    """Import SGLang, once. Returns what is stood in for."""
    require("SGLang", "triton", "transformers", "openai", "PIL", "pydantic")
    _forget_partial_import()
    root = put_on_path("sglang", source)
    gpu = posing.arch() if interpreted() else None
    if (root, gpu) not in _stand_ins:
        if _stand_ins:
            raise CannotRun("this process has already started SGLang for another GPU")
        _stand_ins[root, gpu] = _import(gpu)
    return _stand_ins[root, gpu]


def _forget_partial_import() -> None:
    """The kernel-level target imports a few files under empty packages, which have no file."""
    if "sglang" in sys.modules and not hasattr(sys.modules["sglang"], "__file__"):
        for name in [name for name in sys.modules if name.partition(".")[0] == "sglang"]:
            del sys.modules[name]


def _import(gpu: str | None) -> list[str]:
    if gpu is not None and gpu.startswith("gfx"):
        raise CannotRun(f"SGLang's classes cannot pose as {gpu}: its AMD paths need a ROCm build")
    blanks = Blanks(_UNUSED)
    written_for = "the class targets were written for SGLang 1.0"
    with starting("SGLang", written_for), _quietly(), _hidden(_OPTIONAL if gpu else ()):
        if gpu:
            _pose_as(gpu)
        importlib.import_module("sglang.srt.layers.attention.triton_backend")
        importlib.import_module("kvgate.engines.sglang.target")
    stand_ins = [
        "the model runner and the scheduler; chunked prefill and the graphs of prefills are off",
        "the CUDA graph of a decode, by calling the layer with the metadata of its capture",
    ]
    if gpu:
        stand_ins.append(f"the platform, as {gpu}")
        stand_ins.append("the compiled store_cache, with SGLang's own fallback in torch")
        stand_ins.append("torch.compile, by running eagerly")
    if blanks.served:
        stand_ins.append(f"unused modules, with blanks: {', '.join(sorted(blanks.served))}")
    return stand_ins


def _pose_as(gpu: str) -> None:
    """The GPU's generation picks the tile sizes, and its SM count the decode's splits."""
    posing.pose_as(gpu)
    from sglang.kernels import arch
    from sglang.kernels.arch._cuda import CudaArch
    from sglang.srt import utils

    arch._DEVICE_ARCH = CudaArch()
    utils.get_device_core_count = lambda device_id=0: GPUS[gpu].sms
    utils.get_device_capability = lambda device_id=None: posing.capability(gpu)


@contextmanager
def _hidden(packages: tuple[str, ...]) -> Iterator[None]:
    """Make these fail to import, unless they already have been."""
    hidden = [name for name in packages if name not in sys.modules]
    for name in hidden:
        sys.modules[name] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


@contextmanager
def _quietly() -> Iterator[None]:
    """SGLang warns of every quantisation library that it lacks."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
