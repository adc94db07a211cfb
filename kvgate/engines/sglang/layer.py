"""One attention layer's settings, and the `RadixAttention` that a model would make for them."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from sglang.srt.layers.quantization.kv_cache import BaseKVCacheMethod
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention

from kvgate.properties.ops.attention.batch import Batch

LAYER_ID = 0


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    """What a server fixes when it starts. The defaults are a small, plain decoder."""

    device: str
    attn_type: str = "decoder"
    causal: bool = True
    dtype: torch.dtype = torch.bfloat16
    cache_dtype: torch.dtype = torch.bfloat16
    heads: int = 2
    kv_heads: int = 1
    head_size: int = 64
    value_size: int = 64
    page_size: int = 1
    scale: float = 0.125
    window: int | None = None
    chunk: int | None = None
    softcap: float | None = None
    kv_scales: tuple[float, float] = (1.0, 1.0)
    variant: str | None = None

    @classmethod
    def of(cls, batch: Batch) -> Self:
        paged = batch.attn_type != "encoder_only"
        if paged:
            kv_heads = batch.key_cache.shape[2]
        else:
            assert batch.key is not None
            kv_heads = batch.key.shape[1]
        return cls(
            device=batch.query.device.type,
            attn_type=batch.attn_type,
            causal=batch.causal,
            dtype=batch.query.dtype,
            cache_dtype=batch.key_cache.dtype,
            heads=batch.query.shape[1],
            kv_heads=kv_heads,
            head_size=batch.query.shape[2],
            value_size=batch.output.shape[2],
            page_size=batch.page_size if paged else 1,
            scale=batch.scale,
            window=batch.window,
            chunk=batch.chunk,
            softcap=batch.softcap,
            kv_scales=(float(batch.k_scale), float(batch.v_scale)),
            variant=batch.variant,
        )

    @property
    def cross_attention(self) -> bool:
        return self.attn_type == "encoder_decoder"

    @property
    def bidirectional_decoder(self) -> bool:
        return self.attn_type == "decoder" and not self.causal

    @property
    def sliding_window_size(self) -> int | None:
        """Gemma, gpt-oss and most other models count the keys before the query's own."""
        return None if self.window is None else self.window - 1


def make_layer(config: LayerConfig) -> Any:
    attn_type = AttentionType.DECODER
    if config.attn_type == "encoder_only":
        attn_type = AttentionType.ENCODER_ONLY
    elif config.bidirectional_decoder:
        attn_type = AttentionType.DECODER_BIDIRECTIONAL
    layer = RadixAttention(
        num_heads=config.heads,
        head_dim=config.head_size,
        scaling=config.scale,
        num_kv_heads=config.kv_heads,
        layer_id=LAYER_ID,
        logit_cap=config.softcap or 0.0,
        v_head_dim=config.value_size,
        sliding_window_size=config.sliding_window_size,
        is_cross_attention=config.cross_attention,
        attn_type=attn_type,
        use_irope=config.chunk is not None,  # how Llama 4 marks its chunked layers
    )
    if config.kv_scales != (1.0, 1.0):
        _load_scales(layer, *config.kv_scales)
    return layer.to(config.device)


def _load_scales(layer: Any, k_scale: float, v_scale: float) -> None:
    """As from a checkpoint that has them, which SGLang does whatever the cache's dtype is."""
    method = BaseKVCacheMethod(quant_config=None)
    method.create_weights(layer)
    layer.k_scale.fill_(k_scale)
    layer.v_scale.fill_(v_scale)
    method.process_weights_after_loading(layer)
