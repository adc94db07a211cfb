"""Wrap one of vLLM's backend classes as a kvgate backend."""

from contextlib import suppress
from typing import Any

from torch import Tensor

from kvgate.core.errors import CannotRun, unknown
from kvgate.core.gpus import GPUS
from kvgate.engines import aiter, trials
from kvgate.engines.blanks import refusing_missing_libraries
from kvgate.engines.steps import error_of, layer_of, trial_batch
from kvgate.engines.vllm import cache, metadata, mla, page_layout
from kvgate.engines.vllm.layers import Capacity, Selection, Weights
from kvgate.engines.vllm.runner import Runner
from kvgate.engines.vllm.startup import VLLM
from kvgate.engines.vllm.support import FEATURES, Support
from kvgate.properties.ops.attention.backend import Backend
from kvgate.properties.ops.attention.batch import Batch
from kvgate.properties.ops.attention.case import Case


class VllmTarget(Backend):
    slow_to_load = True

    def __init__(self, class_or_name: Any) -> None:
        is_plugin = not isinstance(class_or_name, str)
        self._selection = _selected(class_or_name)
        if VLLM.posed and GPUS[VLLM.posed].backend == "hip":
            aiter.start_for_an_engine(VLLM.root.parent)
        self._class = VLLM.with_blanks_for_missing(self._selection.register)
        self._serving: tuple[object, Runner] | None = None
        self._support = Support(self._selection, self._class)
        plain = self._support.plain
        self.capabilities = self._support.capabilities()
        self.notes = self._support.missing_features(is_plugin)
        self._page_layout = self._find_page_layout(plain)
        self._windowed_prefill = self._refusal_of_a_windowed_prefill(plain)
        if VLLM.posed and not is_plugin:
            trials.leave_out_compiled_kernels(self, plain)
        self.stand_ins = _stand_ins(plain)

    def unsupported(self, case: Case) -> str | None:
        if case.attn_type == "encoder_decoder" and not case.cached:
            idle = any(not queries for queries, _ in case.seqs)
            if idle or "skipped_slots" in case.hazards:
                return "vLLM's cross-attention writes every key of a request, at its first query"
        if case.window and case.max_query_len > 1 and self._windowed_prefill:
            return self._windowed_prefill
        return self._support.refusal(case)

    def forward(self, batch: Batch) -> Tensor:
        with refusing_missing_libraries():
            return self._runner_for(batch).step(batch, self._page_layout)

    def _find_page_layout(self, plain: Case) -> str | None:
        """Return the order inside the backend's pages, or None if its cache's shape states it."""
        if plain.latent:
            return None
        case = Case(
            property="write",
            inputs="randn",
            dtype=plain.dtype,
            kv_heads=3,
            head_size=plain.head_size,
            page_size=cache.kernel_block_size(self._class, plain.page_size) or plain.page_size,
            seqs=[(3, 3)],
            topk=plain.topk,
            topk_block=plain.topk_block,
        )
        batch = trial_batch(case, self.capabilities, VLLM.device.type)
        is_opaque = False
        with suppress(Exception):  # the gate meets the same error again, and reports it
            runner = self._runner_for(batch)
            is_opaque = runner.cache is not None and runner.cache.has_opaque_halves
            if is_opaque:
                runner.step(batch, "nhd")  # this layout copies each half back unchanged
        self._serving = None
        return page_layout.written_by(batch) if is_opaque else None

    def _refusal_of_a_windowed_prefill(self, plain: Case) -> str | None:
        """Try such a step, since an MLA backend may have its window only for a draft's decodes."""
        if not plain.latent or "window" not in self.capabilities.features:
            return None
        case = plain.but(window=2, seqs=[(1, 3), (2, 3)])
        error = error_of(self.forward, trial_batch(case, self.capabilities, VLLM.device.type))
        return f"vLLM refuses it: {error}" if isinstance(error, NotImplementedError) else None

    def _runner_for(self, b: Batch) -> Runner:
        """Return a runner for the batch. It is reused until the settings or the pool change."""
        layer = layer_of(b)
        if missing := layer.features - {*FEATURES, *self.capabilities.features}:
            raise NotImplementedError(f"vLLM's layers have no {', '.join(sorted(missing))}")
        by_head = (None if x is None else tuple(x.tolist()) for x in (b.alibi_slopes, b.sinks))
        weights, usual = Weights(b.scale, *by_head), Capacity()
        padding = len(b.query) - b.num_actual_tokens
        capacity = Capacity(
            pages=len(b.key_cache) or usual.pages,
            longest=metadata.max_model_len(b),
            seqs=max(usual.seqs, len(b.seq_lens) + padding),
            tokens=max(usual.tokens, len(b.query)),
            graphs=padding > 0,
        )
        if self._serving is None or self._serving[0] != (layer, weights, capacity):
            self._serving = None  # free the old cache before making the new one
            # Only an audit sends a batch that vLLM would refuse.
            forced = self._support.refusal(layer) is not None
            runner = Runner(self._selection, layer, weights, capacity, forced)
            self._serving = (layer, weights, capacity), runner
        return self._serving[1]


def _stand_ins(plain: Case) -> list[str]:
    parts = [
        *VLLM.replaced_parts(),
        "vLLM's model runner and model configuration; torch.compile is off",
        "the CUDA graph of a decode, by calling the layer with the metadata of its capture",
    ]
    if VLLM.posed:
        parts.append("the GPU's tensors, by tensors that are `is_cuda` but whose device is cpu")
    if not VLLM.is_built:
        compiled = "cache writes, gathers, merges and paged_attention_rocm"
        parts.append(f"vLLM's compiled {compiled} if called, by the oracle")
    if not cache.spec_gives_strides():
        parts.append("the padded pages of a hybrid model, by pages without padding")
    if plain.latent:
        parts.append("MLA's up-projection, by one that selects channels")
    if plain.latent and mla.drives_prefills():
        where = "" if VLLM.posed else " for heads of 512"
        parts.append(f"MLA's prefill kernel{where}, by vLLM's own in torch")
    if plain.topk:
        parts.append("the indexer, by the lists of the case")
    if plain.topk_block > 1:
        parts.append("the model's block-sparse layer, by one that only writes and attends")
    return parts


def _selected(class_or_name: Any) -> Selection:
    """Find the backend in vLLM's registry. A class replaces the backend whose name it has."""
    members = VLLM.lookup("AttentionBackendEnum").__members__
    if not isinstance(class_or_name, str):
        member = members.get(class_or_name.get_name(), members["CUSTOM"])
        return Selection(member, f"{class_or_name.__module__}.{class_or_name.__qualname__}")
    name = class_or_name.upper().replace("-", "_")
    if name not in members:
        raise CannotRun(unknown(f"backend of {VLLM.label}", name, members))
    if not members[name].value:
        raise CannotRun(f"{name} is only a placeholder in vLLM's registry, and has no class")
    return Selection(members[name], members[name].value)
