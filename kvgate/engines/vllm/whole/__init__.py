"""The target `vllm/engine`: vLLM's own scheduler, block manager and model runner, unedited.

A finding's script holds a copy of `tiny_model`, `tap`, `client` and `driver`. Of kvgate, those may
therefore import only each other, and `model`, `buffers` and `blanking` of the operation.
"""
