"""The target `vllm/engine`: vLLM's own scheduler, block manager and model runner, unedited."""
