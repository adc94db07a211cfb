"""See what SGLang's model runner gives the model in each step, and what the layers return."""

import itertools
from typing import Any

import torch

from kvgate.properties.ops.engine.blanking import Blanking
from kvgate.properties.ops.engine.model import Chunk, LayerCall, Step


class Tap:
    """Watches SGLang's model runner, to tell the model whose tokens it is about to be given."""

    def __init__(self, scheduler: Any) -> None:
        self._runner = runner = scheduler.tp_worker.model_runner
        self._model = runner.model
        self._forward, runner.forward = runner.forward, self._forwarding
        self._run_batch, scheduler.run_batch = scheduler.run_batch, self._running
        self._step = Step([], [], [], {})
        self._batch: list[Any] = []  # SGLang's requests, in the order of the step's rows
        self._retractions: dict[str, int] = {}  # how often each request had lost its pages

    def _running(self, batch: Any) -> Any:
        self._batch = list(batch.reqs)
        return self._run_batch(batch)

    def _forwarding(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if self._step.chunks:
            raise NotImplementedError("SGLang ran two batches in a step, and one would go unjudged")
        model, rows, blanking = self._model, len(batch.input_ids), Blanking()
        model.step_buffers.prepare(self._chunks(batch, batch.input_ids, batch.positions))
        calls = [self._addresses(batch, x["owner"], blanking) for x in model.ideal.layers]
        model.given.fill_(-1)
        result = self._forward(batch, *args, **kwargs)
        blanking.restore()
        # A CUDA graph has copies of the inputs, so the model's own record is what is judged.
        self._step = Step(
            chunks=self._chunks(batch, *model.given),
            layers=[
                x._replace(output=model.step_buffers.output(n, rows)) for n, x in enumerate(calls)
            ],
            preempted=self._retracted(),
            answers={},
            padding=int((model.given[0, rows:] >= 0).sum()) if result.can_run_graph else 0,
        )
        return result

    def _chunks(self, batch: Any, tokens: torch.Tensor, positions: torch.Tensor) -> list[Chunk]:
        lengths = batch.extend_seq_lens_cpu
        if batch.forward_mode.is_decode() or batch.forward_mode.is_target_verify():
            lengths = [len(batch.input_ids) // len(self._batch)] * len(self._batch)
        ends = itertools.pairwise([0, *itertools.accumulate(lengths)])
        return [
            Chunk(int(request.rid), rows, tokens[rows].tolist(), positions[rows].tolist())
            for request, rows in zip(self._batch, itertools.starmap(slice, ends), strict=True)
        ]

    def _retracted(self) -> list[int]:
        """Return the requests of this step that have lost their pages since they last ran."""
        now = {request.rid: request.retraction_count for request in self._batch}
        lost = [int(name) for name, count in now.items() if count > self._retractions.get(name, 0)]
        self._retractions |= now
        return lost

    def _addresses(self, batch: Any, layer: int, blanking: Blanking) -> LayerCall:
        """Return a layer's slots and tables in its own pool, and blank that pool's free pages."""
        runner, page = self._runner, self._runner.page_size
        pool, allocator = runner.token_to_kv_pool, runner.token_to_kv_pool_allocator
        slots = batch.out_cache_loc
        tables = runner.req_to_token_pool.req_to_token[batch.req_pool_indices, ::page]
        if runner.is_hybrid_swa and self._model.ideal.layers[layer]["window"]:
            slots, tables = map(allocator.translate_loc_from_full_to_swa, (slots, tables))
            allocator = allocator.swa_attn_allocator
        elif runner.is_hybrid_swa:
            allocator = allocator.full_attn_allocator
        free = allocator.get_all_free_pages().tolist()
        for cache in pool.get_kv_buffer(layer):
            if len(cache) != allocator.size + page:
                raise TypeError("the first axis of a layer's cache does not count its slots")
            blanking.hide(cache.unflatten(0, (-1, page)), free)
        return LayerCall(torch.empty(0), slots.tolist(), (tables // page).tolist(), page, free)

    def take_step(self, answers: dict[int, list[int]]) -> Step:
        step, self._step = self._step, Step([], [], [], {})
        return step._replace(answers=answers)
