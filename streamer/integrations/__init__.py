"""Loading into modules, transformers and vLLM."""
