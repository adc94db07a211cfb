"""The settings of a vLLM server that must not change an answer. Each is a variant of the target."""

LAYOUT = "VLLM_KV_CACHE_LAYOUT="  # a layout's name follows
NAMED_CACHE_DTYPE = "--kv-cache-dtype spelled out"  # such as bfloat16 for auto, or fp8_e4m3 for fp8
PADDED_PAGES = "pages padded to another layer's size"
PROMPT_ENDS = "single queries end their prompts"  # They are otherwise decodes.
SPARSE_PREFILL = "sparse_mla_force_mqa"  # A short prefill otherwise takes a dense kernel.
SPECULATION = "--speculative-config"


def draft_tokens(variant: str | None) -> int:
    """Return the most draft tokens that a request may verify in one step."""
    return 3 if variant == SPECULATION else 0
