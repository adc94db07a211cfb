"""One attention layer's settings, and the `RadixAttention` that a model would make for them."""

from typing import Any

from sglang.srt.layers.quantization.kv_cache import BaseKVCacheMethod
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention

from kvgate.engines.sglang.startup import SGLANG
from kvgate.engines.steps import layer_of
from kvgate.properties.ops.attention.batch import Batch
from kvgate.properties.ops.attention.case import Case

LAYER_ID = 0


def layer_config(batch: Batch) -> Case:
    """Return the settings that a server would have fixed when it started, for this batch."""
    scales = {"k_scale": float(batch.k_scale), "v_scale": float(batch.v_scale)}
    page_size = 1 if batch.attn_type == "encoder_only" else batch.page_size
    return layer_of(batch).but(page_size=page_size, scale=batch.scale, **scales)


def sliding_window_size(config: Case) -> int | None:
    """Return the window without the query's own key, as Gemma, gpt-oss and most models pass it."""
    return None if config.window is None else config.window - 1


def make_layer(config: Case) -> Any:
    attn_type = AttentionType.DECODER
    if config.attn_type == "encoder_only":
        attn_type = AttentionType.ENCODER_ONLY
    elif config.attn_type == "decoder" and not config.causal:
        attn_type = AttentionType.DECODER_BIDIRECTIONAL
    layer = RadixAttention(
        num_heads=config.heads,
        head_dim=config.head_size,
        scaling=config.softmax_scale,
        num_kv_heads=config.kv_heads,
        layer_id=LAYER_ID,
        logit_cap=config.softcap or 0.0,
        v_head_dim=config.value_channels,
        sliding_window_size=sliding_window_size(config),
        is_cross_attention=config.attn_type == "encoder_decoder",
        attn_type=attn_type,
        use_irope=config.chunk is not None,  # how Llama 4 marks its chunked layers
    )
    if (config.k_scale, config.v_scale) != (1.0, 1.0):
        _load_scales(layer, config.k_scale, config.v_scale)
    return layer.to(SGLANG.device.type)


def _load_scales(layer: Any, k_scale: float, v_scale: float) -> None:
    """Load the scales as from a checkpoint. SGLang does this whatever the cache's dtype is."""
    method = BaseKVCacheMethod(quant_config=None)
    method.create_weights(layer)
    layer.k_scale.fill_(k_scale)
    layer.v_scale.fill_(v_scale)
    method.process_weights_after_loading(layer)
