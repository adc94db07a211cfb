"""Continuous batching ignores Gemma 2's softcap. Exits 1 while it does. Needs transformers only."""

import sys

import torch
from transformers import ContinuousBatchingConfig, Gemma2Config, Gemma2ForCausalLM, GenerationConfig

torch.manual_seed(0)
config = Gemma2Config(
    vocab_size=100,
    hidden_size=64,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    head_dim=32,
    query_pre_attn_scalar=32,
    attn_logit_softcapping=1.0,
    initializer_range=0.5,
    eos_token_id=None,
    tie_word_embeddings=False,
    attn_implementation="eager",
)
model, prompt = Gemma2ForCausalLM(config).eval(), [3, 9, 27, 4, 55, 6, 70, 8]

alone = model.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)[0, 8:].tolist()
(batched,) = model.generate_batch(
    [prompt],
    generation_config=GenerationConfig(max_new_tokens=8, do_sample=False, eos_token_id=-1),
    continuous_batching_config=ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=64),
    progress_bar=False,
).values()
print(f"generate:       {alone}\ngenerate_batch: {batched.generated_tokens}")
sys.exit(alone != batched.generated_tokens)
