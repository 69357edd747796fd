"""The entry point through which vLLM learns of `--load-format streamer`."""


def register() -> None:
    """vLLM calls this in each of its processes, and may do so more than once."""
    from vllm.model_executor import model_loader

    from .loader import StreamerLoader

    if model_loader._LOAD_FORMAT_TO_MODEL_LOADER.get("streamer") is not StreamerLoader:
        model_loader.register_model_loader("streamer")(StreamerLoader)
