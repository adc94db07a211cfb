"""The target `openvino`: OpenVINO's PagedAttention operation, on its CPU plugin."""

import sys
from typing import Any

import numpy as np

from kvgate import Backend, Batch, Capabilities, Case

# OpenVINO's model converter reports each import to its makers, and is not needed.
sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]

import openvino as ov  # noqa: E402
from openvino import opset13  # noqa: E402
from openvino.op import _PagedAttentionExtension  # noqa: E402

_SETTINGS = {
    "INFERENCE_PRECISION_HINT": "f32",
    "KV_CACHE_PRECISION": "f32",
    "INFERENCE_NUM_THREADS": 2,
}


def _unused(dtype: type, shape: tuple[int, ...] = (0,)) -> Any:
    return np.zeros(shape, dtype)


class OpenVino(Backend):
    capabilities = Capabilities(
        arrays="numpy",
        dtypes={"float32"},
        page_sizes=[32],
        layout="hnd",
        features={"window", "alibi", "sinks", "uneven_heads"},
        forward_writes_cache=True,
        assumes={"dense_strides", "no_empty_rows", "finite_unused_slots"},
    )
    stand_ins = ("the rest of a last page of V, which a prefill zeroes, by what it held before",)

    def __init__(self) -> None:
        self.core = ov.Core()

    def unsupported(self, case: Case) -> str | None:
        if "skipped_slots" in case.hazards:
            return "OpenVINO finds its slots from the table, and so skips none"
        return None

    def forward(self, batch: Batch) -> Any:
        self.capabilities.refuse_undeclared(batch)
        b: Any = batch
        tokens, queries = b.num_actual_tokens, np.diff(b.query_start_loc)
        live = np.flatnonzero(queries)  # a scheduler leaves out sequences without queries
        counts = -(-b.seq_lens[live] // b.page_size)
        pages = [row[:count] for row, count in zip(b.block_table[live], counts, strict=True)]
        rows = (x[:tokens].reshape(tokens, -1) for x in (b.query, b.key, b.value))
        inputs = [
            *map(np.ascontiguousarray, rows),
            *(b.key_cache, b.value_cache),
            (b.seq_lens - queries)[live],
            np.append(b.query_start_loc[live], np.int32(tokens)),
            np.concatenate(pages),
            np.cumsum([0, *counts], dtype=np.int32),
        ]
        compiled = self.core.compile_model(_model(b, inputs), "CPU", _SETTINGS)
        request = compiled.create_infer_request()
        for index, x in enumerate(inputs):
            request.set_input_tensor(index, ov.Tensor(x, shared_memory=True))
        tails = [
            b.value_cache[own[-1], :, (keys - 1) % b.page_size + 1 :]
            for own, keys in zip(pages, b.seq_lens[live], strict=True)
        ]
        before = [tail.copy() for tail in tails]
        request.infer()
        for tail, held in zip(tails, before, strict=True):
            np.copyto(tail, held, where=tail == 0)
        return request.get_output_tensor(0).data.reshape(tokens, *b.output.shape[1:]).copy()


def _model(b: Any, inputs: list[Any]) -> Any:
    """Return a model of one PagedAttention operation, with `inputs` as its parameters."""
    parameters = [opset13.parameter([-1, *x.shape[1:]], x.dtype) for x in inputs]
    # The operation adds slope * (key - query), and takes sinks as [1, heads, 1, 1].
    constants = [
        np.float32(b.scale),
        np.int32(b.window or 0),
        _unused(np.float32) if b.alibi_slopes is None else b.alibi_slopes,
        np.int32(b.max_seq_len),
        _unused(np.int32),  # the window of score aggregation
        *(_unused(np.int32), _unused(np.int32), _unused(np.float32)),  # cache rotation
        *(_unused(np.float32), np.int32(64), np.int32(8)),  # XAttention
        _unused(np.float32) if b.sinks is None else b.sinks.reshape(1, -1, 1, 1),
        *(
            _unused(np.int32, ()),
            _unused(np.int32),
            _unused(np.int32),
            _unused(np.int32),
        ),  # cache eviction
        *(
            _unused(np.int32),
            _unused(np.uint8),
            _unused(np.int32),
        ),  # token types, and a tree's mask
    ]
    nodes = [*parameters, *map(opset13.constant, constants)]
    attention = _PagedAttentionExtension([node.output(0) for node in nodes])
    for name, cache in (("k", b.key_cache), ("v", b.value_cache)):
        attention.get_rt_info()[f"num_{name}_heads"] = cache.shape[1]
        attention.get_rt_info()[f"{name}_head_size"] = cache.shape[3]
    return ov.Model([attention.output(0)], parameters)
