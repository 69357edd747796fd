"""sentence-transformers: its own constructor builds the model, with our weights.

It has no way to be given weights. So while it runs, this thread's calls of the two methods that it
reads them with come here.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from sentence_transformers.base.model import BaseModel
from sentence_transformers.base.modules import Module
from transformers import PreTrainedModel

import streamer
from streamer.errors import FormatError, OptionError, quote

from .request import Request, blaming, refuse_unsupported, warn_of_unused
from .transformers import weights
from .transformers.builder import asks_for_kernels

_TO_FIND_FILES = ("token", "cache_dir", "revision", "local_files_only", "adapter_kwargs")
_lock = threading.Lock()


def load_model(request: Request) -> Any:
    model_class, arguments, options = request.model_class, request.arguments, request.options
    if not issubclass(model_class, BaseModel):
        raise OptionError(f"model_class must be a whole model's class, not {quote(model_class)}")
    if arguments.get("backend", "torch") != "torch":
        raise OptionError("from_pretrained loads only the torch backend; leave backend out")
    if (request.folder / "adapter_config.json").exists():
        raise FormatError(
            f"{request.origin} has a PEFT adapter, whose base sentence-transformers would fetch "
            "itself; load the base, and then call model.load_adapter"
        )
    asked = arguments.get("model_kwargs") or {}

    def part(subfolder: str, **changes: Any) -> Request:
        if os.path.isabs(subfolder) or ".." in subfolder.split("/"):
            raise FormatError(f"{request.origin} has a module at {quote(subfolder)}, outside it")
        return request.part(subfolder, **changes) if subfolder else request

    def transformer(model_class: Any, _: object, subfolder: str = "", **given: Any) -> Any:
        given = {name: it for name, it in given.items() if name not in _TO_FIND_FILES}
        stored = given.pop("dtype", None) or given.pop("torch_dtype", None)
        refuse_unsupported(given)
        if asks_for_kernels(given) and not asks_for_kernels(arguments | asked):
            raise FormatError(
                f"the settings in {request.origin} ask for a kernel, which may be code from the "
                "Hub, and that is never run on a source's word; choose it in model_kwargs="
            )
        dtype = options["dtype"] or (None if stored == "auto" else stored)
        inner = part(subfolder)
        inner.options = inner.options | {"dtype": streamer.Read("", dtype=dtype).dtype}
        inner.model_class, inner.arguments = model_class, given
        return weights.load_model(inner)

    def small_module(
        _: object, model_name_or_path: str, subfolder: str = "", model: Any = None, **__: Any
    ) -> Any:
        inner = part(subfolder, via=None, variant=None)
        with inner.open(include=None, exclude=None, transform=None) as checkpoint:
            file, names = checkpoint.info.files[0], list(checkpoint.info.tensors)
            state = dict(zip(names, checkpoint.read(names, device="cpu"), strict=True))
        if model is None:
            return state
        report = model.load_state_dict(state, strict=False)
        own = model.state_dict(keep_vars=True)
        loaded = {id(own[name]) for name in own if name in state}  # A tie is stored once.
        missing = [name for name in report.missing_keys if id(own[name]) not in loaded]
        inner.require_complete(file, model, {"missing_keys": missing, "mismatched_keys": []})
        warn_of_unused(file, model, report.unexpected_keys)
        return model

    device = None if asked.get("device_map") is not None else options["device"]
    device = f"cuda:{device}" if isinstance(device, int) else device and str(device)
    with (
        _lock,
        _diverted(PreTrainedModel, "from_pretrained", transformer),
        _diverted(Module, "load_torch_weights", small_module),
        blaming(f"{model_class.__name__} cannot be built from {request.origin}"),
    ):
        model = model_class(str(request.folder.absolute()), device=device or "cpu", **arguments)
    request.require_same_parts()
    return model.eval()


@contextmanager
def _diverted(owner: type, name: str, ours: Callable[..., Any]) -> Iterator[None]:
    """Send this thread's calls of a class method to `ours`, but for those that name no folder."""
    theirs, thread = vars(owner)[name].__func__, threading.current_thread()

    def either(cls: type, *given: Any, **named: Any) -> Any:
        is_ours = threading.current_thread() is thread and given[:1] != (None,)
        return (ours if is_ours else theirs)(cls, *given, **named)

    with patch.object(owner, name, classmethod(either)):
        yield
