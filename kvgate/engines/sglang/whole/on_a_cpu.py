"""Let SGLang's scheduler and model runner take a GPU's paths on a CPU."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from sglang.kernels.ops.speculative import cache_locs, reconstruct_tree, spec_tree
from sglang.srt.arg_groups import speculative_hook
from sglang.srt.configs import load_config
from sglang.srt.distributed import bootstrap
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator as WindowAllocator
from sglang.srt.model_executor.cuda_graph_config import Backend, Phase, check_cuda_graph_backend
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.model_executor.model_runner_components import cuda_graph_setup
from sglang.srt.model_executor.runner import decode_cuda_graph_runner
from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner
from sglang.srt.model_executor.runner_backend.full_cuda_graph_backend import FullCudaGraphBackend
from sglang.srt.platforms import current_platform
from sglang.srt.platforms.interface import PlatformCapabilities
from sglang.srt.utils import device

STAND_INS = (
    "CUDA graphs, by calls of the model on their captures' metadata",
    "the compiled store_cache, by SGLang's own fallback in torch",
    "the compiled kernels that verify drafts, by SGLang's own in Triton",
    "torch.compile, by running eagerly",
    "the measuring of the GPU's free memory",
)


class _Graphs(FullCudaGraphBackend):  # type: ignore[misc]
    """Stands in for each CUDA graph by a call of the model on the metadata of its capture.

    Like a real graph, it sees only what later steps put into the same tensors.
    """

    def capture_session(self, stream: Any) -> Any:
        return nullcontext()

    def capture_one(self, shape_key: Any, forward_fn: Callable[[], Any], **_: Any) -> None:
        self._graphs[shape_key] = forward_fn, self._cuda_graph_runner.attn_backend.forward_metadata

    def replay(self, shape_key: Any, static_forward_batch: Any, **_: Any) -> Any:
        forward, metadata = self._graphs[shape_key]
        with mock.patch.object(self._cuda_graph_runner.attn_backend, "forward_metadata", metadata):
            return forward()


def _capture_decode_graphs(model_runner: Any, prefill_runner: Any) -> Any:
    """Make the runner that SGLang has for a GPU's graphs, and not the one for a CPU's."""
    is_disabled = check_cuda_graph_backend(Phase.DECODE, Backend.DISABLED)
    runner = None if is_disabled else DecodeCudaGraphRunner(model_runner)
    return cuda_graph_setup.GraphCapture(
        runner=runner, memory_phase="decode", memory_usage_gb=0, capture_time=0
    )


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


_FREE_BYTES = 80 << 30  # A case sets the pool's size, so the host's own memory must not limit it.
_A_GPUS = PlatformCapabilities(supports_triton=True, graph_capture=True)
_REPLACEMENTS: tuple[tuple[Any, str, Any], ...] = (
    # SGLang does these things only because its device is a CPU.
    (bootstrap, "_bind_threads_if_cpu", _nothing),
    (bootstrap, "_init_cpu_threads_env", _nothing),
    (speculative_hook, "_disable_overlap_schedule_for_cpu", _nothing),
    (device, "get_free_cpu_memory", lambda: _FREE_BYTES),
    (device, "get_cpu_ids_by_node", list),
    # These choose the Triton kernels that allocate slots, free them, and verify drafts.
    (current_platform, "capabilities", _A_GPUS),
    (WindowAllocator, "_free_swa_pages_none_cuda", WindowAllocator._free_swa_pages_cuda),
    (cache_locs, "_is_cuda", True),
    (reconstruct_tree, "_is_xpu", True),
    (spec_tree, "_is_xpu", True),
    # These let SGLang's own runner pad a batch for a graph.
    (cuda_graph_setup, "capture_decode_graph", _capture_decode_graphs),
    (ForwardMode, "is_cpu_graph", ForwardMode.is_cuda_graph),
    (decode_cuda_graph_runner, "resolve_decode_backend", _Graphs),
    (DecodeCudaGraphRunner, "_record_in_graph_metadata_prep_done", _nothing),
    # SGLang parses one setting with a library that may not be installed.
    (load_config, "meteorjson", json),
)


@contextmanager
def as_on_a_gpu() -> Iterator[None]:
    with ExitStack() as undo, torch.compiler.set_stance("force_eager"):
        for owner, name, value in _REPLACEMENTS:
            undo.enter_context(mock.patch.object(owner, name, value))
        yield


def verify_as_on_a_gpu(scheduler: Any) -> None:
    """Give the Triton backend the kernel with which an NVIDIA GPU attends to a chain of drafts."""
    backend = scheduler.tp_worker.model_runner.attn_backend
    if hasattr(backend, "use_verify_splitkv"):
        backend.use_verify_splitkv = backend.topk == 1
