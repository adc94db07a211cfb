"""Let vLLM's model runner run on a CPU that poses as a GPU. Importing this changes torch."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import vllm.v1.worker.cpu.shm  # noqa: F401 (vLLM's own stand-ins for streams and pinned memory)
from vllm.config import CUDAGraphMode
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

from kvgate.engines.vllm.startup import VLLM


def _capture(manager: Any, create_forward: Callable[..., Any], *_: Any, **__: Any) -> None:
    """Stand in for each CUDA graph by a call of the model on the metadata of its capture.

    Like a real graph, it sees only what later steps put into the same tensors.
    """
    if VLLM.is_before(0, 35):
        create_forward = partial(create_forward, warmup=False)
    for shape in manager._capture_descs.get(CUDAGraphMode.FULL, ()):
        forward = create_forward(shape)
        forward(CUDAGraphMode.NONE)
        manager.graphs[shape] = SimpleNamespace(replay=partial(forward, CUDAGraphMode.FULL))
    manager._graphs_captured = True


CudaGraphManager.capture = _capture
type(current_platform).get_global_graph_pool = lambda self: None
# These report on a GPU's memory.
torch.cuda.memory.get_allocator_backend = lambda: "none"
torch.accelerator.max_memory_allocated = lambda device_index=None: 0
type(current_platform).get_current_memory_usage = classmethod(lambda cls, device=None: 0.0)
