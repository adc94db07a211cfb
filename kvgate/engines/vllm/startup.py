"""Import vLLM whole, built or not, and give it a platform."""

import importlib
import importlib.metadata
import logging
import os
import re
import runpy
import sys
import warnings
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from kvgate.core import posing
from kvgate.core.errors import CannotRun, is_users
from kvgate.core.gpus import GPUS
from kvgate.engines import imports, peer
from kvgate.engines.vllm import operations

OLDEST = (0, 12)
KNOWN = "these targets were written for vLLM 0.12 to 0.35"
# vLLM imports these on the way to its attention layers, which do not use them.
_UNUSED = """aiohttp blake3 cachetools cbor2 cloudpickle compressed_tensors cpuinfo einops fastapi
gguf ijson jsonschema llguidance mistral_common openai_harmony orjson oss_harmony
partial_json_parser prometheus_client pybase64 requests sentencepiece starlette tiktoken urllib3
uvicorn uvloop xgrammar zmq"""
_COMPILED = (
    "vllm._C",
    "vllm._C_stable_libtorch",
    "vllm._moe_C",
    "vllm._moe_C_stable_libtorch",
    "vllm._rocm_C",
)
_FLASH_ATTENTION = ("vllm.vllm_flash_attn._vllm_fa2_C", "vllm.vllm_flash_attn._vllm_fa3_C")
# Where a name has lived in the releases that are known, the newest first.
_HOMES = {
    "Attention": ("model_executor.layers.attention.attention", "attention.layer"),
    "MLAAttention": ("model_executor.layers.attention.mla_attention", "attention.layer"),
    **{
        name: (f"model_executor.layers.attention.{module}", f"attention.layers.{module}")
        for name, module in {
            "EncoderOnlyAttention": "encoder_only_attention",
            "CrossAttention": "cross_attention",
            "ChunkedLocalAttention": "chunked_local_attention",
        }.items()
    },
    "AttentionBackendEnum": ("v1.attention.backends.registry", "attention.backends.registry"),
    "register_backend": ("v1.attention.backends.registry", "attention.backends.registry"),
    "_cached_get_attn_backend": ("v1.attention.selector", "attention.selector"),
    "CommonAttentionMetadata": ("v1.attention.backend", "v1.attention.backends.utils"),
}


@dataclass
class Vllm:
    """The vLLM of this process."""

    root: Path
    version: str
    device: torch.device
    posed: str | None  # the GPU that it is told it has, if it has none
    blanks: imports.Blanks
    replaced: list[str]  # compiled operations

    @property
    def platform(self) -> Any:
        return self.module("platforms").current_platform

    @property
    def shared_layers_have_kv(self) -> bool:
        """Whether a layer that shares another's cache is still given its own, unused, K and V."""
        return _is_before(self.version, (0, 30))

    @cached_property
    def has_older_runner(self) -> bool:
        """Whether a server may use the model runner that vLLM 0.35 no longer has."""
        return self._has_module("v1.worker.gpu_model_runner")

    def _has_module(self, name: str) -> bool:
        return self.root.joinpath(*name.split(".")).with_suffix(".py").exists()

    def module(self, name: str) -> Any:
        return importlib.import_module(f"vllm.{name}")

    def find(self, name: str) -> Any:
        for home in _HOMES[name]:
            if self._has_module(home):
                return getattr(self.module(home), name)
        raise CannotRun(f"vLLM {self.version} has no {name}; {KNOWN}")

    def tensors_on_its_gpu(self) -> AbstractContextManager[object]:
        """On a posed GPU, make `Tensor.is_cuda` true for vLLM's and a plugin's code.

        A backend may leave its own kernel for a fallback when a tensor is not on a GPU, and that
        kernel would then pass without having run. torch, Triton and kvgate still learn the truth.
        """
        if not self.posed:
            return nullcontext()
        is_cuda = property(lambda tensor: is_users(sys._getframe(1)))
        return mock.patch.object(torch.Tensor, "is_cuda", is_cuda)

    def stand_ins(self) -> list[str]:
        found = [f"the GPU of vLLM {self.version}, posed as {self.posed}"] if self.posed else []
        if self.posed:
            found.append("the GPU's tensors, by tensors that are `is_cuda` but whose device is cpu")
        found += [
            "vLLM's model runner and model configuration; torch.compile is off",
            "the CUDA graph of a decode, by calling the layer with the metadata of its capture",
        ]
        if self.replaced:
            found.append(f"vLLM's compiled {', '.join(self.replaced)}, by the oracle")
        if unused := sorted(name for name in self.blanks.served if not name.startswith("vllm.")):
            found.append(f"modules that attention does not use: {', '.join(unused)}")
        return found


_started: list[Vllm] = []


def start(source: str | None, hint: str) -> Vllm:
    """The first call decides the source and the GPU for the whole process."""
    if not _started:
        root = imports.put_on_path("vllm", source)
        version = _version(root)
        if _is_before(version, OLDEST):
            raise CannotRun(
                f"vLLM {version} has no registry of backends that validate themselves; {KNOWN}"
            )
        with imports.starting(f"vLLM {version}", KNOWN):
            _started.append(_import(root, version, hint))
    return _started[0]


def _version(root: Path) -> str:
    """Returns the version that a build or a wheel recorded, without importing vLLM."""
    path = root / "_version.py"
    recorded = runpy.run_path(str(path)) if path.exists() else {}
    return str(recorded.get("__version__", "of an unknown version"))


def _is_before(version: str, release: tuple[int, int]) -> bool:
    """A checkout without tags calls itself 0.1, and is taken to be recent."""
    return (0, 1) < imports.release(version) < release


def _import(root: Path, version: str, hint: str) -> Vllm:
    imports.require(
        "vLLM", "triton", "pydantic", "PIL", "openai", "psutil", "transformers.configuration_utils"
    )
    real_gpu = torch.cuda.is_initialized() and not peer.interpreted()
    posed = None if real_gpu else posing.arch(_usual_gpu(hint))
    logging.getLogger("vllm").setLevel(os.environ.get("VLLM_LOGGING_LEVEL", "CRITICAL"))
    os.environ.setdefault("VLLM_CONFIGURE_LOGGING", "0")
    os.environ.setdefault("VLLM_PLUGINS", "")
    blanks = imports.Blanks(_UNUSED.split())
    if posed:
        posing.pose_as(posed)
        # With no visible device, vLLM keeps Triton although no driver is active.
        os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
        warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
    built = not posed and _is_built(root)
    if not built:
        present = (root / "vllm_flash_attn").glob("*.so") if real_gpu else ()
        loadable = {f"vllm.vllm_flash_attn.{path.name.partition('.')[0]}" for path in present}
        blanks.also(*_COMPILED, *(name for name in _FLASH_ATTENTION if name not in loadable))

    installed = importlib.metadata.version
    importlib.metadata.version = lambda name: version if name == "vllm" else installed(name)  # type: ignore[assignment]
    device = torch.device("cuda", torch.cuda.current_device()) if real_gpu else torch.device("cpu")
    vllm = Vllm(root, version, device, posed, blanks, [])
    rocm = GPUS[posed].backend == "hip" if posed else torch.version.hip is not None
    _set_platform(rocm, posed)
    if not built:
        vllm.replaced = operations.install(vllm.module("_custom_ops"), vllm.platform.fp8_dtype())
    vllm.find("Attention")  # most of vLLM is imported here, where a failure gets its cause
    return vllm


def _usual_gpu(hint: str) -> str:
    """Returns the GPU to pose as for a backend's name or a plugin's text, without --arch."""
    if re.search("rocm_?segmented", hint, re.IGNORECASE):
        return "gfx1100"
    return "gfx942" if re.search("rocm|aiter", hint, re.IGNORECASE) else "sm90"


def _is_built(root: Path) -> bool:
    """Whether the library of cache operations is there, and fits this torch."""
    for path in sorted(root.glob("_C*.so")):
        try:
            torch.ops.load_library(path)
        except OSError:
            return False
    return hasattr(torch.ops._C_cache_ops, "reshape_and_cache_flash")


def _set_platform(rocm: bool, posed: str | None) -> None:
    """vLLM's own class for the platform, which then decides selection, refusals and fp8."""
    if "vllm" in sys.modules and not posed:
        return
    # `import vllm` may already ask for the platform, so its package is run afterwards.
    spec = importlib.util.find_spec("vllm")
    assert spec is not None and spec.loader is not None
    package = sys.modules["vllm"] = importlib.util.module_from_spec(spec)
    platforms = importlib.import_module("vllm.platforms")
    # Some releases ask a process group whether to log, before the platform exists.
    vars(importlib.import_module("vllm.logger"))["_should_log_with_scope"] = lambda scope: True
    name = "rocm.RocmPlatform" if rocm else "cuda.NonNvmlCudaPlatform"
    platforms.resolve_current_platform_cls_qualname = lambda: f"vllm.platforms.{name}"  # type: ignore[attr-defined]
    platform = type(platforms.current_platform)
    if posed:
        gpu = GPUS[posed]
        platform.dispatch_key, platform.device_type = "CPU", "cpu"
        platform.is_pin_memory_available = staticmethod(lambda: False)
        platform.get_device_name = staticmethod(lambda device_id=0: torch.cuda.get_device_name())
        shared = SimpleNamespace(
            get_max_shared_memory_per_block_device_attribute=lambda device: gpu.shared_memory
        )
        mock.patch.object(torch.ops, "_C_cuda_utils", shared, create=True).start()
    spec.loader.exec_module(package)
