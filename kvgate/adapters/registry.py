"""The targets that have a name: the built-in ones, and those of installed packages.

A package adds one with an entry point in the group `kvgate.targets`.
"""

import re
from functools import cache
from importlib.metadata import entry_points
from typing import NamedTuple

from kvgate.core.gpus import GPUS


class Named(NamedTuple):
    spec: str  # MODULE:NAME
    package: str | None = None  # the other project's package, whose folder --source names
    extra: str | None = None  # the extra of kvgate that installs what the target needs


_BUILT_IN = {
    "triton": Named("kvgate.adapters.own_triton:Triton"),
    "triton-sparse": Named("kvgate.adapters.own_sparse:TritonSparse"),
    "triton-indexer": Named("kvgate.adapters.own_sparse:TritonIndexer"),
    "vllm-triton": Named("kvgate.adapters.vllm_triton:VllmTriton", "vllm"),
    "vllm-rocm": Named("kvgate.adapters.vllm_rocm:VllmRocm", "vllm"),
    "vllm-encoder": Named("kvgate.adapters.vllm_encoder:VllmEncoder", "vllm"),
    "vllm-merge": Named("kvgate.adapters.vllm_merge:VllmMerge", "vllm"),
    "vllm-mla": Named("kvgate.adapters.vllm_decode:VllmMla", "vllm"),
    "vllm-sparse-mla": Named("kvgate.adapters.vllm_sparse:VllmSparseMla", "vllm"),
    "vllm-qsa": Named("kvgate.adapters.vllm_sparse:VllmQsa", "vllm"),
    "vllm-minimax": Named("kvgate.adapters.vllm_sparse:VllmMinimax", "vllm"),
    "vllm-packed": Named("kvgate.adapters.vllm_deepseek:VllmPacked", "vllm"),
    "vllm-indexer": Named("kvgate.adapters.vllm_deepseek:VllmIndexer", "vllm"),
    "vllm-compress": Named("kvgate.adapters.vllm_deepseek:VllmCompress", "vllm"),
    "vllm-ranks": Named("kvgate.adapters.vllm_ranks:VllmRanks", "vllm"),
    "vllm-conv": Named("kvgate.adapters.causal_conv:VllmConv", "vllm"),
    "flashmla": Named("kvgate.adapters.flashmla:FlashMla", "vllm"),
    "flashmla-sparse": Named("kvgate.adapters.flashmla:FlashMlaSparse", "vllm"),
    "fa3": Named("kvgate.adapters.fa3:FlashAttention3", "vllm"),
    "aiter": Named("kvgate.adapters.aiter:Aiter", "aiter"),
    "sglang": Named("kvgate.adapters.sglang:Sglang", "sglang"),
    "sglang-sparse-mla": Named("kvgate.adapters.sglang_sparse:SglangSparseMla", "sglang"),
    "sglang-nvfp4": Named("kvgate.adapters.sglang_sparse:SglangNvfp4", "sglang"),
    "sglang-ranks": Named("kvgate.adapters.sglang_sparse:SglangRanks", "sglang"),
    "sglang-conv": Named("kvgate.adapters.causal_conv:SglangConv", "sglang"),
    "conch": Named("kvgate.adapters.conch:Conch", "conch"),
    "flex": Named("kvgate.adapters.flex:Flex"),
    "flashinfer": Named("kvgate.adapters.flashinfer:FlashInfer", "flashinfer"),
    "pallas": Named("kvgate.adapters.pallas:Pallas", extra="jax"),
    "openvino": Named("kvgate.adapters.openvino:OpenVino", extra="openvino"),
    "transformers-eager": Named("kvgate.adapters.continuous_batching:Eager", extra="model"),
    "transformers-sdpa": Named("kvgate.adapters.continuous_batching:Sdpa", extra="model"),
    "reference": Named("kvgate.adapters.oracle:Reference"),
}
# The kinds of GPU whose code paths each peer's kernels can take on a CPU.
_POSED_KINDS = {"vllm": ("cuda", "hip"), "sglang": ("cuda",), "aiter": ("hip",)}


@cache
def names() -> dict[str, Named]:
    added = {point.name: Named(point.value) for point in entry_points(group="kvgate.targets")}
    return _BUILT_IN | {name: named for name, named in added.items() if name not in _BUILT_IN}


def is_solution(target: str) -> bool:
    return target.lower().endswith(".json") and not is_whole_engine(target)


def is_file(target: str) -> bool:
    """Return whether the target is a shared library or a solution, and not a Python object."""
    is_library = re.search(r"\.so(\.\d+)*$", target) is not None and not is_whole_engine(target)
    return is_solution(target) or is_library


def is_whole_engine(target: str) -> bool:
    """Return whether the target is one like `vllm/engine`, which its own flags may follow."""
    return re.match(r"\s*(vllm|sglang)/engine(\s|$)", target.lower()) is not None


def takes_source(target: str) -> bool:
    """Return whether --source applies. For a user's module, it goes first on the import path."""
    if is_file(target):
        return False
    return target not in _BUILT_IN or _BUILT_IN[target].package is not None


def source_for(target: str, source: str | None) -> str | None:
    """Return `source` if the target takes one. Some commands share it among several targets."""
    return source if takes_source(target) else None


def is_built_in(target: str) -> bool:
    """Return whether kvgate itself defines the name, such as `triton` or `vllm/TRITON_ATTN`."""
    is_backend_class = re.fullmatch(r"(vllm|sglang)/[\w-]+", target) is not None
    return target in _BUILT_IN or is_backend_class or is_whole_engine(target)


def why_not_posed(target: str, arch: str) -> str | None:
    """Return why `--arch` with this GPU cannot change what a target does, or None if it can."""
    if is_file(target) and not is_solution(target):
        return "a shared library cannot be told which GPU it has"
    if target not in _BUILT_IN:
        return None
    kinds = _POSED_KINDS.get(_BUILT_IN[target].package or "", ())
    if not kinds:
        return "on a CPU it takes the same code paths for every GPU"
    if GPUS[arch].backend not in kinds:
        possible = [name for name, gpu in GPUS.items() if gpu.backend in kinds]
        return f"it can take the code paths of {', '.join(possible)} only"
    return None


def arch_for(target: str, arch: str | None) -> str | None:
    """Return `arch` if the target can pose as it. Some commands share it among several targets."""
    return None if arch is None or why_not_posed(target, arch) else arch
