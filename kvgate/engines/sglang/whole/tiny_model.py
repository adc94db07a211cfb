"""The ideal model as a model of SGLang."""

from typing import Any

import torch
from torch import Tensor

from kvgate.properties.ops.engine.buffers import Buffers
from kvgate.properties.ops.engine.model import VOCABULARY, IdealModel


class TinyModel(torch.nn.Module):
    """SGLang's attention layers, with the ideal model's numbers in place of every other layer."""

    ideal: IdealModel  # It is set before SGLang builds the model.

    def __init__(self, config: Any, quant_config: Any = None, prefix: str = "") -> None:
        from sglang.srt.layers.logits_processor import LogitsProcessor

        super().__init__()
        self.config, numbers = config, range(len(self.ideal.layers))
        self.layers = torch.nn.ModuleList(self._attention(number) for number in numbers)
        # These are not parameters, which SGLang's loader would fill with random numbers.
        self._sinks = [self.ideal.by_head(number, "sinks") for number in numbers]
        self.lm_head = torch.nn.Module()
        self.lm_head.weight = torch.eye(VOCABULARY, dtype=self.ideal.dtype)
        self.logits_processor = LogitsProcessor(config)
        self.step_buffers = Buffers(self.ideal, config.most_rows)
        # The tokens and the positions that the model was last given, even within a CUDA graph.
        self.given = torch.zeros(2, config.most_rows, dtype=torch.int64)

    def _attention(self, number: int) -> torch.nn.Module:
        from sglang.srt.layers.radix_attention import RadixAttention

        layer = self.ideal.layers[number]
        return RadixAttention(
            num_heads=layer["kv_heads"] * layer["gqa_ratio"],
            head_dim=layer["head_size"],
            scaling=layer["head_size"] ** -0.5,
            num_kv_heads=layer["kv_heads"],
            layer_id=layer["owner"],
            logit_cap=layer["softcap"] or 0.0,
            sliding_window_size=self.get_attention_sliding_window_size() if layer["window"] else -1,
        )

    def get_attention_sliding_window_size(self) -> int | None:
        """Return the window without the query's own key, as Gemma and gpt-oss do."""
        return self.config.sliding_window - 1 if self.config.sliding_window else None

    def forward(self, input_ids: Tensor, positions: Tensor, forward_batch: Any) -> Any:
        rows = len(input_ids)
        self.given[0, :rows], self.given[1, :rows] = input_ids, positions
        for number, (layer, sinks) in enumerate(zip(self.layers, self._sinks, strict=True)):
            query, key, value = self.step_buffers.inputs(number, rows)
            options = {} if sinks is None else {"sinks": sinks}
            if self.ideal.layers[number]["shares_cache"]:
                output = layer(query, None, None, forward_batch, save_kv_cache=False, **options)
            else:
                output = layer(query, key, value, forward_batch, **options)
            self.step_buffers.keep_output(number, output)
        return self.logits_processor(
            input_ids, self.step_buffers.logits(rows), self.lm_head, forward_batch
        )

    def load_weights(self, weights: Any) -> None:
        """Load nothing, as the model has no weights."""


def config_of(model: IdealModel, most_rows: int) -> dict[str, Any]:
    """Return the model's config.json. With both kinds of layer, SGLang makes a pool for each."""
    heads = max(layer["kv_heads"] * layer["gqa_ratio"] for layer in model.layers)
    windowed = next((layer for layer in model.layers if layer["window"]), model.layers[0])
    full = next((layer for layer in model.layers if not layer["window"]), windowed)
    kinds = ["sliding_attention" if x["window"] else "full_attention" for x in model.layers]
    return {
        "architectures": ["TinyModel"],
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "eos_token_id": None,
        "hidden_size": VOCABULARY * heads,
        "num_hidden_layers": len(model.layers),
        "layer_types": kinds,
        "num_attention_heads": heads,
        "num_key_value_heads": full["kv_heads"],
        "head_dim": full["head_size"],
        "swa_num_key_value_heads": windowed["kv_heads"],
        "swa_head_dim": windowed["head_size"],
        "has_two_shapes": any(full[size] != windowed[size] for size in ("kv_heads", "head_size")),
        "sliding_window": windowed["window"],
        "max_position_embeddings": 2**20,
        "most_rows": most_rows,
    }
