"""Wrap one of SGLang's backends as a kvgate backend, and call it as a model does."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from torch import Tensor

from kvgate.core.errors import CannotRun, located
from kvgate.engines import trials
from kvgate.engines.blanks import refusing_missing_libraries
from kvgate.engines.sglang import graphs, scheduler, support, triton_paths
from kvgate.engines.sglang.layer import layer_config
from kvgate.engines.sglang.pools import PoolSizes, holding_pages
from kvgate.engines.sglang.posed_step import on_the_posed_gpu
from kvgate.engines.sglang.runner import Runner
from kvgate.engines.sglang.scheduler import Request
from kvgate.engines.sglang.selection import select
from kvgate.engines.sglang.startup import SGLANG
from kvgate.engines.steps import error_of, one_projection, trial_batch
from kvgate.properties.ops.attention.backend import Backend
from kvgate.properties.ops.attention.batch import Batch
from kvgate.properties.ops.attention.case import Case


class SglangTarget(Backend):
    slow_to_load = True

    def __init__(self, class_or_name: type | str) -> None:
        self._selection = select(class_or_name)
        self._runner: Runner | None = None
        self._backend: Any = None
        self._graphs: graphs.DecodeGraphs | None = None
        chosen = triton_paths.choose(self._selection.name)
        plain = support.plain_layer(self._selection)
        self.capabilities = support.capabilities_of(self._selection, plain)
        if SGLANG.posed and isinstance(class_or_name, str):
            trials.leave_out_compiled_kernels(self, plain)
        declared = sorted(self.capabilities.attn_types)
        refused = {name for name in declared if name != "decoder" and self._refuses_a_step(name)}
        self.capabilities = replace(self.capabilities, attn_types={*declared} - refused)
        self.stand_ins = [
            *SGLANG.replaced_parts(),
            "the model runner and the scheduler; chunked prefill and prefills' graphs are off",
            "the CUDA graph of a decode, by calling the layer with the metadata of its capture",
            *chosen,
        ]
        if plain.topk:
            self.stand_ins.append("the indexer, by the lists of the case")
        if SGLANG.posed:
            self.stand_ins.append("the compiled store_cache, by SGLang's own fallback in torch")
            self.stand_ins.append("torch.compile, by running eagerly")

    def _refuses_a_step(self, attn_type: str) -> bool:
        """Try a step, since some backends refuse an attention type only when they are called."""
        case = Case(attn_type=attn_type, dtype="bfloat16", seqs=[(2, 2)])
        error = error_of(self.forward, trial_batch(case, self.capabilities, SGLANG.device.type))
        self._runner = self._backend = None
        return isinstance(error, NotImplementedError)

    def unsupported(self, case: Case) -> str | None:
        return support.never_scheduled(case)

    def forward(self, batch: Batch) -> Tensor:
        self.capabilities.refuse_undeclared(batch)
        config, requests = layer_config(batch), scheduler.requests_of(batch)
        needed = scheduler.pool_sizes_for(batch, requests, config.page_size)
        with refusing_missing_libraries():
            runner = self._runner_for(config, needed)
            pages = holding_pages(runner.token_to_kv_pool, batch)
            posed = on_the_posed_gpu(SGLANG.posed) if SGLANG.posed else nullcontext()
            with nullcontext() if batch.attn_type == "encoder_only" else pages, posed:
                output = self._step(runner, batch, requests)
        rows = batch.output[: batch.num_actual_tokens]
        rows.copy_(output[: len(rows)].view(rows.shape))
        return batch.output

    def _runner_for(self, config: Case, needed: PoolSizes) -> Runner:
        """Return a runner. It is reused until the layer changes or a step outgrows its pools."""
        runner = self._runner
        if runner is not None and runner.config == config and runner.sizes.holds(needed):
            runner.publish_flags()
            return runner
        # Free the old pool first, so that two large pools never coexist.
        self._runner = self._backend = self._graphs = runner = None
        runner = Runner(self._selection.name, config, needed.with_spare())
        self._backend, self._runner = self._selection.make(runner), runner
        return runner

    def _step(self, runner: Runner, batch: Batch, requests: list[Request]) -> Tensor:
        """Call the layer, which writes and attends."""
        options: dict[str, Any] = {"save_kv_cache": not batch.shares_cache}
        if batch.sinks is not None:
            options["sinks"] = batch.sinks
        # For a CPU, torch.compile would generate other code than any server on a GPU runs.
        stance = torch.compiler.set_stance("force_eager" if runner.device == "cpu" else "default")
        with stance, torch.no_grad(), forward_context(ForwardContext(attn_backend=self._backend)):
            try:
                forward_batch = scheduler.schedule(runner, batch, requests)
                if self._is_for_a_graph(batch, requests):
                    rows = len(batch.query)
                    self._graphs = self._graphs or graphs.DecodeGraphs(self._backend, runner)
                    forward_batch = self._graphs.prepare_replay(forward_batch, rows)
                else:
                    rows = batch.num_actual_tokens
                    self._backend.init_forward_metadata(forward_batch)
                options |= self._lists(batch, rows)
                if batch.latent:
                    return _call_mla(runner.model, batch, rows, forward_batch, options)
                return runner.model(*_projected(batch, requests, rows), forward_batch, **options)
            except AttributeError as error:
                if not runner.depends_on_model(error.obj):
                    raise
                lacking = "a model or a KV pool of another kind than plain attention has"
                raise CannotRun(
                    f"{self._selection.label} needs {lacking}: {located(error)}"
                ) from None

    def _lists(self, batch: Batch, rows: int) -> dict[str, Tensor]:
        """Return the lists as the indexer gives them. A fused one has already found the slots."""
        is_fused = getattr(self._backend, "use_fused_topk", False)
        lists = batch.topk_slots if is_fused else batch.topk_indices
        return {} if lists is None else {"topk_indices": lists[:rows, 0].int().contiguous()}

    def _is_for_a_graph(self, batch: Batch, requests: list[Request]) -> bool:
        """Return whether the batch is a padded one of decodes, which only a CUDA graph has."""
        is_padded = len(batch.query) > batch.num_actual_tokens
        decodes = batch.attn_type == "decoder" and batch.causal and scheduler.is_decode(requests)
        return is_padded and decodes and graphs.can_be_captured(self._backend)


def _call_mla(
    layer: Any, batch: Batch, rows: int, forward_batch: Any, options: dict[str, Any]
) -> Tensor:
    """Call the layer as DeepSeek does once it has absorbed the up-projection into the query."""
    assert batch.key is not None
    rank = batch.output.shape[2]
    query, key = batch.query[:rows].contiguous(), batch.key[:rows].contiguous()
    latent, rotary = key[..., :rank], {"q_rope": query[..., rank:], "k_rope": key[..., rank:]}
    return layer(query[..., :rank].contiguous(), latent, latent, forward_batch, **rotary, **options)


def _projected(batch: Batch, requests: list[Request], rows: int) -> tuple[Tensor | None, ...]:
    """Return the first rows of Q, K and V. A model passes None for K and V if a step has none."""
    query, key_rows = batch.query[:rows], rows
    if batch.attn_type == "encoder_decoder":
        key_rows = sum(request.encoder_tokens for request in requests)
    if batch.key is None or batch.value is None or batch.shares_cache or not key_rows:
        return *one_projection(query), None, None
    key, value = batch.key[:key_rows], batch.value[:key_rows]
    if batch.attn_type == "encoder_decoder":
        return *one_projection(query), *one_projection(key, value)
    return one_projection(query, key, value)
