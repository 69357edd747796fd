"""Telling a checkpoint from the other zip archives that people point a loader at."""

from collections.abc import Sequence

from streamer.errors import FormatError, quote, quote_all
from streamer.sources.base import Source

_WEIGHTS = (".safetensors", ".tensors", ".bin", ".pt", ".pth", ".ckpt", ".distcp")
_SAVE = "and save its state_dict() with streamer.save"
# By how the name of one of its members ends.
_KINDS = {
    "/constants.pkl": "a TorchScript program; save its state_dict() instead",
    "/archive_format": f"a torch.export program (.pt2); open it with torch.export.load, {_SAVE}",
    "/serialized_exported_program.json": f"a torch.export program; use torch.export.load, {_SAVE}",
    "/.data/extern_modules": f"a torch.package; open it with torch's PackageImporter, {_SAVE}",
    "/model.weights.h5": "a Keras model (.keras); open it with Keras, and export its weights",
    "/saved_model.pb": "a zip of a TensorFlow SavedModel; use the model's safetensors",
}


def checkpoint_folder(source: Source, members: Sequence[bytes]) -> bytes:
    """The top folder that holds the pickle. For any other zip, raises an error that names it."""
    pickles = [name for name in members if name.endswith(b"/data.pkl") and name.count(b"/") == 1]
    folder = pickles[0].removesuffix(b"data.pkl") if len(pickles) == 1 else None
    if folder is None or folder + b"constants.pkl" in members:
        names = [name.decode(errors="replace") for name in members if not name.endswith(b"/")]
        raise FormatError(f"{source.name} is {_what_instead(names, len(pickles))}")
    return folder


def _what_instead(names: list[str], pickles: int) -> str:
    for ending, kind in _KINDS.items():
        if any(f"/{name}".endswith(ending) for name in names):
            return kind
    if names and all(name.endswith(".npy") for name in names):
        return (
            "a NumPy archive (.npz); read it with numpy.load, and save its arrays as tensors with "
            "streamer.save"
        )
    if weights := [name for name in names if name.endswith(_WEIGHTS)]:
        return (
            f"a zip archive of a model's folder, with {quote_all(weights, 3)}; unpack it, and "
            "load that folder or file"
        )
    if not pickles and (found := [name for name in names if f"/{name}".endswith("/data.pkl")]):
        return (
            f"a torch checkpoint that was unpacked and zipped again, with {quote(found[0])} at the "
            "wrong depth; zip it so that one top folder holds data.pkl"
        )
    return (
        f"a zip archive of {quote_all(names, 3) or 'no files'}, with {pickles} data.pkl records in "
        "its top folders, and a torch checkpoint has one; unpack it, and load the weights within"
    )
