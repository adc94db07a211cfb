"""Run decodes as SGLang's CUDA graph does: padded, and with the metadata of the capture."""

from copy import copy
from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_mode import ForwardMode

from kvgate.engines.sglang.runner import Runner

# A server keeps these for each graph and refills them, so the graph reads their new contents.
_REFILLED = ("positions", "req_pool_indices", "seq_lens", "seq_lens_cpu", "out_cache_loc")


def can_be_captured(backend: Any) -> bool:
    return type(backend).init_cuda_graph_state is not AttentionBackend.init_cuda_graph_state


class DecodeGraphs:
    def __init__(self, backend: Any, runner: Runner) -> None:
        self._backend, self._runner = backend, runner
        backend.init_cuda_graph_state(runner.sizes.requests, runner.sizes.requests)

    def prepare_replay(self, decodes: Any, size: int) -> Any:
        """Capture a graph of `size` requests, and refill it with `decodes`. Returns its batch.

        A graph keeps the numbers and the addresses that it was captured with. The backend still
        prepares each step, but only what it writes to those addresses reaches the kernels.
        """
        backend = self._backend
        filler = backend.get_cuda_graph_seq_len_fill_value()
        zeros, runner = [0] * size, self._runner  # padding has the reserved row and slot
        captured = ForwardBatch(
            forward_mode=ForwardMode.DECODE,
            batch_size=size,
            input_ids=runner.tensor(zeros),
            positions=runner.tensor(zeros),
            req_pool_indices=runner.tensor(zeros),
            seq_lens=runner.tensor([filler] * size),
            seq_lens_cpu=torch.tensor([filler] * size),
            seq_lens_sum=filler * size,
            out_cache_loc=runner.tensor(zeros),
        )
        runner.runner_ids.bind_runner_slots(captured)
        backend.init_forward_metadata_out_graph(captured, in_capture=True)
        metadata = backend.forward_metadata

        for name in _REFILLED:
            getattr(captured, name)[: decodes.batch_size] = getattr(decodes, name)
        step = copy(captured)
        step.actual_forward_mode = decodes.forward_mode
        step.num_padding = size - decodes.batch_size
        step.seq_lens_sum = decodes.seq_lens_sum + step.num_padding * filler
        for name in ("out_cache_loc", "out_cache_loc_virtual", "iteration_ids", "iteration_cols"):
            setattr(step, name, getattr(decodes, name))
        backend.init_forward_metadata_out_graph(step)

        backend.forward_metadata = metadata
        backend.init_forward_metadata_in_graph(captured)
        return captured
