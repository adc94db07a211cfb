"""The part of a watch that runs inside vLLM's workers. No error here may reach the server."""
