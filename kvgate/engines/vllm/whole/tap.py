"""See what vLLM's model runner gives the model in each step, and what the layers return."""

from typing import Any

import torch
from torch import Tensor

from kvgate.engines.vllm.whole.tiny_model import layer_name
from kvgate.properties.ops.engine.blanking import Blanking
from kvgate.properties.ops.engine.model import Chunk, LayerCall, Step


class Tap:
    """Watches vLLM's model runner, to tell the model whose tokens it is about to be given."""

    def __init__(self, engine: Any, numbers: dict[str, int]) -> None:
        self._runner = runner = engine.model_executor.driver_worker.model_runner
        self._pool = engine.engine_core.engine_core.scheduler.kv_cache_manager.block_pool
        self._model, self._numbers = runner.get_model(), numbers
        self._execute_model, runner.execute_model = runner.execute_model, self._executing
        self._prepare_attn, runner.prepare_attn = runner.prepare_attn, self._preparing
        self._chunks: list[Chunk] = []
        self._rows = self._padding = 0
        self._calls: list[LayerCall] = []
        self._blanking = Blanking()
        self._preempted: list[int] = []

    def _executing(self, scheduled: Any, *args: Any, **kwargs: Any) -> Any:
        if self._chunks:
            raise NotImplementedError("vLLM ran two batches in one step, and one would go unjudged")
        self._preempted += [self._numbers[name] for name in scheduled.preempted_req_ids or ()]
        result = self._execute_model(scheduled, *args, **kwargs)
        self._blanking.restore()
        return result

    def _preparing(self, batch: Any) -> Any:
        tables, slots = prepared = self._prepare_attn(batch)
        starts = batch.query_start_loc.tolist()
        for name, start, stop in zip(batch.req_ids, starts, starts[1:], strict=False):
            rows = slice(start, stop)
            tokens, positions = batch.input_ids[rows].tolist(), batch.positions[rows].tolist()
            self._chunks.append(Chunk(self._numbers[name], rows, tokens, positions))
        self._model.step_buffers.prepare(self._chunks)
        self._rows = batch.num_tokens
        self._padding = batch.num_tokens_after_padding - batch.num_tokens
        groups = self._runner.kv_cache_config.kv_cache_groups
        for owner in (layer["owner"] for layer in self._model.ideal.layers):
            group = next(n for n, x in enumerate(groups) if layer_name(owner) in x.layer_names)
            own = slots[group].tolist(), tables[group][: len(batch.req_ids)].tolist()
            page_size = self._runner.kernel_block_sizes[group]
            free = self._hide_free_pages(self._model.layers[owner].kv_cache)
            self._calls.append(LayerCall(torch.empty(0), *own, page_size, free))
        return prepared

    def _hide_free_pages(self, cache: Tensor) -> list[int]:
        """Blank a layer's free pages and return them. A block may be split into several pages."""
        split, remainder = divmod(len(cache), len(self._pool.blocks))
        if remainder:
            raise TypeError("the first axis of a layer's cache does not count its pages")
        blocks = (x.block_id for x in self._pool.blocks if not (x.ref_cnt or x.is_null))
        free = [block * split + part for block in blocks for part in range(split)]
        self._blanking.hide(cache, free)
        return free

    def take_step(self, answers: dict[int, list[int]]) -> Step:
        layers = [
            call._replace(output=self._model.step_buffers.output(number, self._rows))
            for number, call in enumerate(self._calls)
        ]
        step = Step(self._chunks, layers, self._preempted, answers, self._padding)
        self._chunks, self._calls, self._preempted, self._padding = [], [], [], 0
        return step
