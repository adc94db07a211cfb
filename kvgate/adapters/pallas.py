"""The target `pallas`: JAX's ragged paged attention for TPUs, in Pallas's interpret mode."""

from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import literals
from jax.experimental import pallas
from jax.experimental.pallas import tpu
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

from kvgate import Backend, Batch, Capabilities, Case

_KEYS_PER_BLOCK, _QUERIES_PER_BLOCK = 128, 32
_CURSOR = 3  # In this operand, a program tells the next which sequence and buffer it has reached.
_pallas_call = pallas.pallas_call


def _call_keeping_the_cursor(kernel: Any, *, grid_spec: Any, **options: Any) -> Any:
    """Move the cursor to scratch memory, since the interpreter drops writes to a scalar operand."""
    grid_spec.scratch_shapes = (*grid_spec.scratch_shapes, tpu.SMEM((2,), jnp.int32))

    def with_scratch(*refs: Any) -> None:
        @pallas.when((pallas.program_id(0) == 0) & (pallas.program_id(1) == 0))  # type: ignore[untyped-decorator]
        def _() -> None:
            refs[-1][...] = refs[_CURSOR][...]

        kernel(*refs[:_CURSOR], refs[-1], *refs[_CURSOR + 1 : -1])

    return _pallas_call(with_scratch, grid_spec=grid_spec, **options)


class Pallas(Backend):
    # Masked values are multiplied by a zero weight.
    capabilities = Capabilities(
        arrays="jax",
        dtypes={"bfloat16", "float32"},
        kv_dtypes={"auto", "float8_e4m3fn", "float8_e5m2"},
        page_sizes=[16, 64, 128, 256],
        head_sizes=[128, 256],
        kv_heads=[1, 2, 4, 8],
        features={"window", "softcap"},
        assumes={"finite_unused_slots", "no_empty_rows", "small_pool"},
    )
    cpu_only = True
    stand_ins = (
        "the TPU, by Pallas's interpreter",
        "the table of tuned block sizes, by one size",
        "a scalar operand that it writes, by scratch memory",
    )

    def __init__(self) -> None:
        # The interpreter asks each index of a masked store for its shape, and a literal has none.
        setattr(literals.TypedInt, "shape", ())  # noqa: B010
        jax.config.update("jax_disable_most_optimizations", True)  # each shape runs once

    def unsupported(self, case: Case) -> str | None:
        return "an fp8 cache needs two KV heads or more" if case.fp8 and case.kv_heads < 2 else None

    def forward(self, batch: Batch) -> Any:
        self.capabilities.refuse_undeclared(batch)
        b, starts = batch, np.asarray(batch.query_start_loc)
        live = np.flatnonzero(np.diff(starts))  # the kernel takes no sequence without queries
        pages, size, _, channels = b.key_cache.shape
        both = np.stack([np.asarray(b.key_cache), np.asarray(b.value_cache)], 3)
        quantized = both.itemsize == 1
        with (
            tpu.force_tpu_interpret_mode(True),
            mock.patch.object(pallas, "pallas_call", _call_keeping_the_cursor),
        ):
            return ragged_paged_attention(
                b.query,
                jnp.asarray(both.reshape(pages, size, -1, channels)),
                np.asarray(b.seq_lens)[live],
                np.asarray(b.block_table)[live],
                np.append(starts[live], starts[-1]),
                np.array([len(live)], np.int32),
                sm_scale=b.scale,
                sliding_window=b.window,
                soft_cap=b.softcap,
                k_scale=float(b.k_scale) if quantized else None,
                v_scale=float(b.v_scale) if quantized else None,
                num_kv_pages_per_block=min(max(1, _KEYS_PER_BLOCK // size), b.block_table.shape[1]),
                num_queries_per_block=min(_QUERIES_PER_BLOCK, len(b.query)),
            )
