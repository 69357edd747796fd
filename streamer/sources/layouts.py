"""Pure rules for which files of a folder make up its model."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cache
from typing import NamedTuple

from streamer.errors import FormatError, NotFoundError, quote, quote_all

WEIGHT_SUFFIXES = [".safetensors", ".tensors", ".bin", ".pt", ".pth", ".ckpt"]
"""Where a folder has the same weights in several formats, the first of these is read."""

_MOST_CHOICES = 20
_PICKLED = WEIGHT_SUFFIXES[2:]
# What each library calls a model's weights. Mistral's come last: they repeat transformers' ones.
_USUAL = [
    ("model", ".safetensors"),
    ("model", ".tensors"),
    ("pytorch_model", ".bin"),
    ("diffusion_pytorch_model", ".safetensors"),
    ("diffusion_pytorch_model", ".bin"),
    ("adapter_model", ".safetensors"),
    ("adapter_model", ".bin"),
    ("consolidated", ".safetensors"),
]
_INDEX = r"(?P<index>(?:\.(?P<before>[^.]+))?\.index(?:\.(?P<after>.+))?\.json)?"
_SHARD = re.compile(r"-([0-9]{1,6})-of-([0-9]{1,6})(?=\.|$)")
# What trainers and exporters leave beside weights, under the same suffixes.
_NOT_WEIGHTS = re.compile(
    r"(training_args|optimizer|scheduler|scaler|sampler|rng_state|random_states|trainer_state)"
    r"([_.-].*)?|.*optim_states|(openvino|ggml)[_-].*|tokenizer"
)
_NOT_A_MODEL = re.compile(r"tokenizer|scheduler|feature_extractor")


class Group(NamedTuple):
    """What the names of the files in one set of weights have in common."""

    stem: str
    variant: str | None
    suffix: str
    is_index: bool
    shards: str | None
    """The `00003` of `-of-00003`."""

    @property
    def model(self) -> str:
        return "model" if self.stem == "pytorch_model" else self.stem

    @property
    def is_usual(self) -> bool:
        return (self.stem, self.suffix) in _USUAL

    @property
    def is_adapter(self) -> bool:
        return self.stem == "adapter_model"

    @property
    def names_a_model(self) -> bool:
        """Whether its name marks it as a whole model, or says how many files make one."""
        return self.is_usual or self.is_index or self.shards is not None

    @property
    def rank(self) -> tuple[bool, int, bool]:
        """transformers' order, in which a single file comes before an index."""
        return self.shards is not None, _preference(self.suffix), self.is_index


def add_suffixes(suffixes: Iterable[str]) -> None:
    """Count a format's files as weights. `streamer.formats.register` calls it."""
    for suffix in suffixes:
        if suffix not in WEIGHT_SUFFIXES:
            WEIGHT_SUFFIXES.append(suffix)
            _USUAL.append(("model", suffix))


@cache
def _name_pattern(*suffixes: str) -> re.Pattern[str]:
    return re.compile(rf"(?P<base>[^.].*?)(?P<suffix>{'|'.join(map(re.escape, suffixes))}){_INDEX}")


def usual_names(variant: str | None) -> list[str]:
    """The file names to try in a folder that cannot be listed."""
    tag = f".{variant}" if variant else ""
    return [
        name
        for stem, suffix in _USUAL
        for name in (f"{stem}{tag}{suffix}", f"{stem}{suffix}.index{tag}.json")
    ]


def choose_files(folder: str, names: Collection[str], variant: str | None) -> list[str]:
    """Which of a folder's `names` to load: one index, or the files of weights.

    Empty if none has the name of weights.
    """
    sets = _grouped(names, variant)
    subfolders = sorted(name for name in names if name.endswith("/") and name[0] != ".")
    if "model_index.json" in names:
        choices = [name for name in subfolders if not _NOT_A_MODEL.match(name)]
        raise _ambiguous(folder, [*([name] for name in choices), *sets.values()], "a pipeline")
    groups = [group for group in sets if group.variant == (variant or None)]
    if sets and not groups:
        raise _other_variants(folder, variant, sets)
    chosen = _best_groups(groups)
    if all(group.is_adapter for group in chosen):  # The base model may be meant instead.
        chosen += _best_groups(
            [group for group in groups if group.names_a_model and not group.is_adapter]
        )
    if len(chosen) > 1 and not all(map(_may_be_a_part, chosen)):
        raise _ambiguous(folder, [sets[group] for group in chosen], "several sets of weights")
    for group in chosen:
        # Without an index, the shards' names are the only sign that one is missing.
        if group.shards and (missing := _missing_shards(sets[group], int(group.shards))):
            raise NotFoundError(f"{folder} lacks the shards {quote_all(missing)}; fetch them")
    return [name for group in chosen for name in sets[group]]


def index_beside(file: str, names: Iterable[str], variant: str | None) -> str | None:
    """The index that goes by the same name as a file of weights."""
    group = group_of(file, variant)
    if group is None or group.is_index:
        return None
    wanted = group._replace(is_index=True)
    return next((name for name in names if group_of(name, variant) == wanted), None)


def _grouped(names: Iterable[str], variant: str | None) -> dict[Group, list[str]]:
    sets: defaultdict[Group, list[str]] = defaultdict(list)
    for name in sorted(names):
        if group := group_of(name, variant):
            sets[group].append(name)
    return sets


def group_of(name: str, asked: str | None) -> Group | None:
    match = _name_pattern(*WEIGHT_SUFFIXES).fullmatch(name)
    if match is None or _NOT_WEIGHTS.fullmatch(match["base"]):
        return None
    shard = _SHARD.search(match["base"])
    stem, variant = _SHARD.sub("", match["base"], count=1), match["before"] or match["after"]
    first, _, rest = stem.partition(".")
    if (first, match["suffix"]) in _USUAL and rest and not rest.isdigit():
        stem, variant = first, rest
    elif asked and stem.endswith(f".{asked}"):
        stem, variant = stem.removesuffix(f".{asked}"), asked
    return Group(stem, variant, match["suffix"], bool(match["index"]), shard[2] if shard else None)


def _best_groups(groups: list[Group]) -> list[Group]:
    """The groups that the libraries' conventions prefer. Several may tie."""
    whole = [group for group in groups if group.is_usual and not group.shards]
    preferred = min((_preference(group.suffix) for group in groups), default=0)
    groups = (
        [group for group in whole if group.stem != "consolidated"]
        or [group for group in groups if group.is_index]
        or [group for group in groups if group.is_usual]
        or [group for group in groups if _preference(group.suffix) == preferred]
    )
    best: dict[str, tuple[bool, int, bool]] = {}
    for group in groups:
        best[group.model] = min(group.rank, best.get(group.model, group.rank))
    return [group for group in groups if group.rank == best[group.model]]


def _preference(suffix: str) -> int:
    return WEIGHT_SUFFIXES.index(_PICKLED[0] if suffix in _PICKLED else suffix)


def _may_be_a_part(group: Group) -> bool:
    """Whether to read this group together with the others in its folder, as one model.

    Never for pickles: a folder of them holds a training run, or slices for several ranks.
    """
    return not (group.names_a_model or group.suffix in _PICKLED)


def _ambiguous(folder: str, sets: list[list[str]], what: str) -> FormatError:
    # Shown by its first file alone, a set of shards would invite loading a part of a model.
    choices = [
        f"the {len(files)} shards {quote(files[0])} to {quote(files[-1])}"
        if files[1:]
        else quote(files[0])
        for files in sets[:_MOST_CHOICES]
    ]
    more = f" and {len(sets) - len(choices)} more" if sets[_MOST_CHOICES:] else ""
    return FormatError(
        f"{folder} holds {what}: {', '.join(choices)}{more}; name the one to load, or give a list "
        "of all its files"
    )


def _other_variants(folder: str, variant: str | None, groups: Iterable[Group]) -> NotFoundError:
    wanted = f"of the variant {quote(variant)}" if variant else "without a variant"
    choices = " or ".join(sorted({f"variant={quote(group.variant)}" for group in groups}))
    return NotFoundError(f"{folder} holds no weights {wanted}; use {choices}")


def _missing_shards(files: list[str], count: int) -> list[str]:
    numbers = {int(shard[1]) for name in files if (shard := _SHARD.search(name))}
    first = 0 if 0 in numbers and count not in numbers else 1
    return [_renumbered(files[0], n) for n in range(first, first + count) if n not in numbers]


def _renumbered(name: str, number: int) -> str:
    return _SHARD.sub(lambda shard: f"-{number:0{len(shard[1])}}-of-{shard[2]}", name, count=1)


def shard_in_doubt(files: list[str]) -> str | None:
    """Shard `N` of `N`, if absent from a set that counts from 0. gpt-oss has one; most do not."""
    shard = _SHARD.search(files[0])
    last = _renumbered(files[0], int(shard[2])) if shard and not int(shard[1]) else None
    return None if last in files else last


def needing_a_listing(names: Collection[str]) -> list[str]:
    """The weights that may be only a part of a model, if `names` is only a part of its folder."""
    sets = _grouped(names, None)
    indexed = {group._replace(is_index=False) for group in sets if group.is_index}

    def whole(group: Group) -> bool:
        if group.shards is None or group._replace(shards=None) in indexed:
            return group.names_a_model
        return not (_missing_shards(sets[group], int(group.shards)) or shard_in_doubt(sets[group]))

    return [name for group in sets if not whole(group) for name in sets[group]]


def is_weights(name: str) -> bool:
    return group_of(name, None) is not None
