"""The ideal model as a model of vLLM."""

from typing import Any

import torch
from torch import Tensor

from kvgate.properties.ops.engine.buffers import Buffers
from kvgate.properties.ops.engine.model import VOCABULARY, IdealModel


class TinyModel(torch.nn.Module):
    """vLLM's attention layers, with the ideal model's numbers in place of every other layer."""

    ideal: IdealModel  # It is set before vLLM builds the model.

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        numbers = range(len(self.ideal.layers))
        self.layers = torch.nn.ModuleList(self._attention(vllm_config, n) for n in numbers)
        self.step_buffers = Buffers(self.ideal, vllm_config.scheduler_config.max_num_batched_tokens)

    def _attention(self, vllm_config: Any, number: int) -> torch.nn.Module:
        from vllm.model_executor.layers import attention

        layer, slopes = self.ideal.layers[number], self.ideal.by_head(number, "alibi")
        sinks = self.ideal.by_head(number, "sinks")
        options = {
            "per_layer_sliding_window": layer["window"],
            "attention_chunk_size": layer["chunk"],
            "logits_soft_cap": layer["softcap"],
            "alibi_slopes": None if slopes is None else slopes.tolist(),
            "sinks": None if sinks is None else sinks.to(self.ideal.dtype),
            "kv_sharing_target_layer_name": layer_name(layer["owner"])
            if layer["shares_cache"]
            else None,
        }
        kind = attention.ChunkedLocalAttention if layer["chunk"] else attention.Attention
        return kind(
            num_heads=layer["kv_heads"] * layer["gqa_ratio"],
            head_size=layer["head_size"],
            scale=layer["head_size"] ** -0.5,
            num_kv_heads=layer["kv_heads"],
            cache_config=vllm_config.cache_config,
            prefix=layer_name(number),
            **{name: value for name, value in options.items() if value is not None},
        )

    def forward(self, input_ids: Tensor, positions: Tensor, **_: Any) -> Tensor:
        rows = len(input_ids)
        for number, layer in enumerate(self.layers):
            self.step_buffers.keep_output(number, layer(*self.step_buffers.inputs(number, rows)))
        return self.step_buffers.logits(rows)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return hidden_states

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        raise NotImplementedError("the ideal model has no embeddings")

    def load_weights(self, weights: Any) -> set[str]:
        return set()


def layer_name(layer: int) -> str:
    return f"model.layers.{layer}.attn"


def config_of(model: IdealModel) -> dict[str, Any]:
    """Return the model's config.json. Where layers differ, it has the largest of each size."""
    heads = max(layer["kv_heads"] * layer["gqa_ratio"] for layer in model.layers)
    return {
        "architectures": ["TinyModel"],
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": VOCABULARY * heads,
        "num_hidden_layers": len(model.layers),
        "num_attention_heads": heads,
        "num_key_value_heads": max(layer["kv_heads"] for layer in model.layers),
        "head_dim": max(layer["head_size"] for layer in model.layers),
        "max_position_embeddings": 2**20,
        "attention_chunk_size": max(layer["chunk"] or 0 for layer in model.layers) or None,
    }
