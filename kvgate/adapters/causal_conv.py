"""The targets `vllm-conv` and `sglang-conv`: the engines' Triton kernels for the convolution."""

from types import SimpleNamespace
from typing import Any

from torch import Tensor

from kvgate.adapters.engine_kernels import EngineKernels
from kvgate.engines.sglang.startup import SGLANG
from kvgate.engines.vllm.startup import VLLM
from kvgate.properties.ops.causal_conv import Batch, Capabilities

_DTYPES = {"float16", "bfloat16", "float32"}
_FEATURES = {"bias", "silu", "fp32_weights"}


def _layer(b: Batch) -> dict[str, Any]:
    return {"weight": b.weight, "bias": b.bias, "activation": "silu" if b.silu else None}


def _prefill_arguments(b: Batch) -> dict[str, Any]:
    """Return the arguments that both engines' prefills take. They take x as [dim, tokens]."""
    return _layer(b) | {
        "x": b.x.T,
        "conv_states": b.conv_state,
        "query_start_loc": b.query_start_loc,
        "cache_indices": b.state_indices,
        "has_initial_state": b.has_initial_state,
    }


def _decode_arguments(b: Batch) -> dict[str, Any]:
    return _layer(b) | {"conv_state": b.conv_state, "conv_state_indices": b.state_indices}


class VllmConv(EngineKernels):
    engine = VLLM
    capabilities: Any = Capabilities(
        dtypes=_DTYPES, features=_FEATURES, widths=range(2, 8), pad_slots={"zero"}
    )

    def load(self) -> None:
        module = "model_executor.layers.mamba.ops.causal_conv1d"
        self.prefill = self.find(module, "causal_conv1d_fn")
        self.update = self.find(module, "causal_conv1d_update")
        self.schedule = self.find("v1.attention.backends.utils", "compute_causal_conv1d_metadata")

    def conv_prefill(self, b: Batch) -> Tensor:
        assert b.query_start_loc is not None
        counts, sequences, chunks = VLLM.call(
            self.schedule, query_start_loc_p_cpu=b.query_start_loc.cpu(), device=b.x.device
        )
        metadata = SimpleNamespace(
            nums_dict=counts, batch_ptr=sequences, token_chunk_offset_ptr=chunks
        )
        return VLLM.call(self.prefill, **_prefill_arguments(b), metadata=metadata).T

    def conv_decode(self, b: Batch) -> Tensor:
        # As in a server, the kernel writes its output over x. It gets a copy with the same strides.
        x = b.x.new_empty_strided(b.x.shape, b.x.stride()).copy_(b.x)
        return VLLM.call(self.update, x=x, **_decode_arguments(b))


class SglangConv(EngineKernels):
    engine = SGLANG
    # Both kernels have branches for widths up to 5. The prefill takes no stride for its indices.
    capabilities: Any = Capabilities(
        dtypes=_DTYPES, features=_FEATURES, widths=range(2, 6), assumes={"dense_indices"}
    )

    def load(self) -> None:
        module = "kernels.ops.mamba.causal_conv1d_triton"
        self.prefill = self.find(module, "causal_conv1d_fn")
        self.update = self.find(module, "causal_conv1d_update")

    def conv_prefill(self, b: Batch) -> Tensor:
        assert b.query_start_loc is not None
        lengths = b.query_start_loc.diff().tolist()
        return SGLANG.call(self.prefill, **_prefill_arguments(b), seq_lens_cpu=lengths).T

    def conv_decode(self, b: Batch) -> Tensor:
        return SGLANG.call(self.update, x=b.x, **_decode_arguments(b))
