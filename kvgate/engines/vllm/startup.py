"""Start vLLM, built or not, and give it a platform."""

import base64
import importlib.metadata
import importlib.util
import logging
import os
import re
import runpy
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from kvgate.core import posing
from kvgate.core.errors import CannotRun
from kvgate.core.gpus import GPUS
from kvgate.engines.engine import Engine, release
from kvgate.engines.peer import empty_package
from kvgate.engines.vllm import operations

_COMPILED = "_C", "_C_stable_libtorch", "_moe_C", "_moe_C_stable_libtorch", "_rocm_C"
# The modules that have held each name in the known releases, the newest first.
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


class Vllm(Engine):
    label = "vLLM"
    unused = """aiohttp blake3 cachetools cbor2 cloudpickle compressed_tensors cpuinfo einops
    fastapi gguf ijson jsonschema llguidance mistral_common openai_harmony orjson oss_harmony
    partial_json_parser prometheus_client requests sentencepiece starlette tiktoken urllib3
    uvicorn uvloop xgrammar zmq"""

    def module(self, name: str) -> Any:
        if name.startswith("models."):  # a model's `__init__.py` would import all its processors
            empty_package(f"vllm.models.{name.split('.')[1]}", self.root.parent)
        return super().module(name)

    def has_module(self, name: str) -> bool:
        return self.root.joinpath(*name.split(".")).with_suffix(".py").exists()

    def lookup(self, name: str) -> Any:
        """Return a class or a function that has moved between releases."""
        for home in _HOMES[name]:
            if self.has_module(home):
                return getattr(self.module(home), name)
        raise CannotRun(f"{self.label} has no {name}; {self.written_for}")

    def is_before(self, major: int, minor: int) -> bool:
        """Compare releases. A checkout without tags calls itself 0.1, and counts as recent."""
        return (0, 1) < release(self.version) < (major, minor)

    def fp8_dtype(self) -> torch.dtype:
        """Return the dtype as which vLLM views an fp8 cache on this GPU."""
        return self.module("platforms").current_platform.fp8_dtype()

    def _import_layers(self) -> None:
        self.lookup("Attention")
        if self.posed:  # vLLM would ask NVIDIA's server whether it can download kernels
            self.module("utils.flashinfer").has_nvidia_artifactory = lambda: True

    def _set_up(self) -> None:
        self.version = _recorded_version(self.root)
        self.label = f"vLLM {self.version}"
        if self.is_before(0, 12):
            lacking = "registry of backends that validate themselves"
            raise CannotRun(f"{self.label} has no {lacking}; {self.written_for}")
        installed = importlib.metadata.version  # vLLM asks this for its own version
        importlib.metadata.version = lambda name: (  # type: ignore[assignment]
            self.version if name == "vllm" else installed(name)
        )
        if importlib.util.find_spec("regex") is None:  # vLLM parses a GPU's name with it
            sys.modules["regex"] = re
        if importlib.util.find_spec("pybase64") is None:  # an engine names a buffer with it
            sys.modules["pybase64"] = base64
        logging.getLogger("vllm").setLevel(os.environ.get("VLLM_LOGGING_LEVEL", "CRITICAL"))
        os.environ.setdefault("VLLM_CONFIGURE_LOGGING", "0")
        os.environ.setdefault("VLLM_PLUGINS", "")
        if self.posed:
            posing.pose_as(self.posed)
            # With no visible device, vLLM keeps Triton although no driver is active.
            os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
            torch.accelerator.empty_cache = lambda: None  # vLLM calls it as its workspace grows
            os.environ["TORCHDYNAMO_DISABLE"] = "1"
            warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
        self.is_built = not self.posed and _loads_compiled_operations(self.root)
        if not self.is_built:
            self.blanks.force(*(f"vllm.{name}" for name in _COMPILED))
            for name in ("_vllm_fa2_C", "_vllm_fa3_C"):  # these may load although the rest does not
                if self.posed or not any(self.root.glob(f"vllm_flash_attn/{name}.*so")):
                    self.blanks.force(f"vllm.vllm_flash_attn.{name}")
        if self.posed or "vllm" not in sys.modules:
            self._import_with_platform()
        if not self.is_built:
            operations.install(self.module("_custom_ops"))

    def _import_with_platform(self) -> None:
        """Import vLLM with its own class for the GPU, which decides selection, refusals and fp8."""
        # vLLM's `__init__.py` may already ask for the platform, so that file is run last.
        spec = importlib.util.find_spec("vllm")
        assert spec is not None and spec.loader is not None
        package = sys.modules["vllm"] = importlib.util.module_from_spec(spec)
        platforms = self.module("platforms")
        # Some releases ask a process group whether to log, before the platform exists.
        self.module("logger")._should_log_with_scope = lambda scope: True
        is_amd = GPUS[self.posed].backend == "hip" if self.posed else torch.version.hip is not None
        name = "rocm.RocmPlatform" if is_amd else "cuda.NonNvmlCudaPlatform"
        platforms.resolve_current_platform_cls_qualname = lambda: f"vllm.platforms.{name}"
        platform = type(platforms.current_platform)
        if self.posed:
            shared_memory = GPUS[self.posed].shared_memory
            platform.dispatch_key, platform.device_type = "CPU", "cpu"
            platform.is_pin_memory_available = staticmethod(lambda: False)
            platform.get_device_name = staticmethod(torch.cuda.get_device_name)
            utilities = SimpleNamespace(
                get_max_shared_memory_per_block_device_attribute=lambda device: shared_memory
            )
            mock.patch.object(torch.ops, "_C_cuda_utils", utilities, create=True).start()
        spec.loader.exec_module(package)


VLLM = Vllm("vllm", "vLLM 0.34 and 0.35 (vllm/NAME takes 0.12 and later)")


def default_gpu(names: str) -> str:
    """Return the GPU that suits a backend, from its name or those of the modules it imports."""
    if re.search("rocm_?segmented", names, re.IGNORECASE):
        return "gfx1100"
    return "gfx942" if re.search("rocm|aiter", names, re.IGNORECASE) else "sm90"


def _recorded_version(root: Path) -> str:
    """Return the version that a build or a wheel recorded, without importing vLLM."""
    path = root / "_version.py"
    recorded = runpy.run_path(str(path)) if path.exists() else {}
    return str(recorded.get("__version__", "of an unknown version"))


def _loads_compiled_operations(root: Path) -> bool:
    """Load vLLM's compiled cache operations, and return whether they exist and fit this torch."""
    for path in sorted(root.glob("_C*.so")):
        try:
            torch.ops.load_library(path)
        except OSError:
            return False
    return hasattr(torch.ops._C_cache_ops, "reshape_and_cache_flash")
