"""One of SGLang's backends behind the gate's interface, called as a model calls it."""

from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from torch import Tensor

from kvgate.core.errors import CannotRun, located
from kvgate.engines.sglang import boot, scheduler, support
from kvgate.engines.sglang.layer import LayerConfig
from kvgate.engines.sglang.pools import Room, holding_pages
from kvgate.engines.sglang.runner import Runner
from kvgate.engines.sglang.scheduler import Request
from kvgate.engines.sglang.selection import Selection
from kvgate.properties.inputs.build import build
from kvgate.properties.memory.placed import PlacedBatch
from kvgate.properties.spec.backend import Backend
from kvgate.properties.spec.batch import Batch
from kvgate.properties.spec.case import Case
from kvgate.reference import fp8

KeyAndValue = tuple[Tensor, Tensor]


class SglangBackend(Backend):
    slow_to_load = True

    def __init__(self, selection: Selection, stand_ins: Collection[str]) -> None:
        on_gpu = torch.cuda.is_available() and not boot.interpreted()
        device = "cuda" if on_gpu else "cpu"
        self.capabilities = support.capabilities_of(selection, device)
        self.stand_ins = stand_ins
        self._selection = selection
        self._runner: Runner | None = None
        self._backend: Any = None
        declared = sorted(self.capabilities.attn_types)
        refused = {name for name in declared if self._refuses_a_step(name, device)} - {"decoder"}
        self.capabilities = replace(self.capabilities, attn_types={*declared} - refused)

    def _refuses_a_step(self, attn_type: str, device: str) -> bool:
        """Some backends say only when they are called that they lack a type, or cannot run here."""
        case = Case(attn_type=attn_type, dtype="bfloat16", seqs=[(2, 2)])
        placed = PlacedBatch(self.capabilities.as_placed(case), build(case), "nhd", device)
        for buffer in placed.buffers:
            buffer.push()
        try:
            self.forward(placed.batch)
        except CannotRun:
            raise
        except Exception as error:  # any other is a failure, which the gate will meet again
            return isinstance(error, NotImplementedError)
        finally:
            self._runner = self._backend = None
        return False

    def unsupported(self, case: Case) -> str | None:
        return support.never_scheduled(case)

    def forward(self, batch: Batch) -> Tensor:
        self.capabilities.refuse_undeclared(batch)
        config, requests = LayerConfig.of(batch), scheduler.requests_of(batch)
        runner = self._runner_for(config, scheduler.room_for(batch, requests, config.page_size))
        new = _new_tokens(batch, requests)
        pages = holding_pages(runner.token_to_kv_pool, batch)
        with nullcontext() if batch.attn_type == "encoder_only" else pages:
            output = self._step(runner, batch, requests, new)
        if new and config.cache_dtype != config.dtype and not scheduler.is_decode(requests):
            # A prefill may read its own tokens from the cache, or as they came. Both are right,
            # and they agree only on tokens that the cache holds exactly. So the step above is
            # judged for its write, and this one for its output.
            output = self._step(runner, batch, requests, _as_cached(new, config))
        rows = batch.output[: batch.num_actual_tokens]
        rows.copy_(output.view(rows.shape))
        return batch.output

    def _runner_for(self, config: LayerConfig, needed: Room) -> Runner:
        """The runner, its layer and its backend last until the layer changes or outgrows them."""
        runner = self._runner
        if runner is not None and runner.config == config and runner.room.holds(needed):
            runner.publish_flags()
            return runner
        self._runner = self._backend = runner = None  # so that two large pools never coexist
        runner = Runner(self._selection.name, config, needed.with_spare())
        self._backend, self._runner = self._selection.make(runner), runner
        return runner

    def _step(
        self, runner: Runner, batch: Batch, requests: list[Request], new: KeyAndValue | None
    ) -> Tensor:
        forward_batch = scheduler.schedule(runner, batch, requests)
        options: dict[str, Any] = {"save_kv_cache": not batch.shares_cache}
        if batch.sinks is not None:
            options["sinks"] = batch.sinks
        # For a CPU, torch.compile would generate other code than any server on a GPU runs.
        stance = torch.compiler.set_stance("force_eager" if runner.device == "cpu" else "default")
        with stance, torch.no_grad(), forward_context(ForwardContext(attn_backend=self._backend)):
            try:
                self._backend.init_forward_metadata(forward_batch)
                return runner.model(*_projected(batch, new), forward_batch, **options)
            except AttributeError as error:
                if not runner.chose(error.obj):
                    raise
                lacking = "a model or a KV pool of another kind than plain attention has"
                raise CannotRun(
                    f"{self._selection.label} needs {lacking}: {located(error)}"
                ) from None


def _new_tokens(batch: Batch, requests: list[Request]) -> KeyAndValue | None:
    """This step's keys and values without the padding rows. A model passes None if it has none."""
    if batch.key is None or batch.value is None or batch.shares_cache:
        return None
    rows = batch.num_actual_tokens
    if batch.attn_type == "encoder_decoder":
        rows = sum(request.encoder_tokens for request in requests)
    return (batch.key[:rows], batch.value[:rows]) if rows else None


def _as_cached(new: KeyAndValue, config: LayerConfig) -> KeyAndValue:
    key, value = (
        fp8.dequantize(fp8.quantize(rows, config.cache_dtype, scale), scale).to(config.dtype)
        for rows, scale in zip(new, config.kv_scales, strict=True)
    )
    return key, value


def _projected(batch: Batch, new: KeyAndValue | None) -> tuple[Tensor | None, ...]:
    """Q, K and V as a model has them: slices of one projection, which SGLang may overwrite."""
    query = batch.query[: batch.num_actual_tokens]
    if new is None:
        return *_side_by_side(query), None, None
    if batch.attn_type == "encoder_decoder":
        return *_side_by_side(query), *_side_by_side(*new)
    return _side_by_side(query, *new)


def _side_by_side(*tensors: Tensor) -> tuple[Tensor, ...]:
    flat = [x.flatten(1) for x in tensors]
    return tuple(torch.cat(flat, dim=1).split([x.shape[1] for x in flat], dim=1))
