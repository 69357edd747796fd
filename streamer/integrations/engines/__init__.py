"""What the loaders for vLLM and SGLang share. Nothing here imports an engine."""
