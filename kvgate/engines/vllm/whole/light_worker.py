"""A worker for vLLM that starts in a moment, since every trace starts an engine of its own."""

from typing import Any

import torch
from vllm.v1.engine.core import EngineCore
from vllm.v1.worker import gpu_worker, worker_base, workspace
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from kvgate.engines.vllm.startup import VLLM

# vLLM shuts an engine down when Python collects it, and destroys the process groups then. That
# could happen while the next engine starts. A tiny engine holds nothing but memory.
EngineCore.shutdown = lambda self: None


class Worker(gpu_worker.Worker):  # type: ignore[misc]
    """vLLM's worker, with no device to set up, no memory to measure and no kernel to warm up."""

    def init_device(self) -> None:
        self.device = VLLM.device
        if not torch.distributed.is_initialized():  # vLLM's own store would leave a file behind.
            store = torch.distributed.HashStore()  # type: ignore[attr-defined]
            torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config,
            self.rank,
            self.distributed_init_method,
            self.device.index or 0,
            "gloo",
        )
        workspace.init_workspace_manager(self.device)
        self.model_runner = GPUModelRunner(self.vllm_config, self.device)

    def determine_available_memory(self) -> int:
        return self.cache_config.kv_cache_memory_bytes

    def compile_or_warm_up_model(self) -> Any:
        if not self.model_config.enforce_eager:
            self.model_runner.capture_model()
        return worker_base.CompilationTimes(0.0, 0.0)
