"""Pure: putting the folder into a command, and what its flags tell about the load to come."""

import json
import math
import os
import re
from collections.abc import Sequence
from itertools import pairwise

PLACEHOLDER = "{}"
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_JSON_FLAG = re.compile(r"--[\w-]+[-_](config|overrides|kwargs|args|params)")
# In a script, it is an empty object after a quoted key, and an empty dict after `name = `.
_IN_TEXT = re.compile(r"""(["']: *|\s= +)?\{\}""")
_PARALLEL = (
    ("--tensor-parallel-size", "-tp", "--tp-size", "--tp"),
    ("--pipeline-parallel-size", "-pp", "--pp-size"),
    ("--data-parallel-size", "-dp"),
)


def with_folder(command: Sequence[str], folder: str) -> list[str]:
    return [_filled(before, word, folder) for before, word in pairwise(["", *command])]


def _filled(before: str, word: str, folder: str) -> str:
    flag, equals, value = word.partition("=")
    if not (equals and re.fullmatch(r"-[\w.-]+", flag)):
        flag, value = before, word
    if value == PLACEHOLDER:
        filled = value if _JSON_FLAG.fullmatch(flag) else folder
    elif _is_json(value):
        escaped = json.dumps(folder)[1:-1]
        filled = _JSON_STRING.sub(lambda it: it[0].replace(PLACEHOLDER, escaped), value)
    else:
        filled = _IN_TEXT.sub(lambda it: it[0] if it[1] else folder, value)
    return word.removesuffix(value) + filled


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict | list)
    except (ValueError, RecursionError):
        return False


def trusts_code(command: Sequence[str]) -> bool:
    return "--trust-remote-code" in _words(command)


def reads_consolidated(command: Sequence[str]) -> bool:
    """Whether it takes Mistral's own layout, as vLLM does if it builds from `params.json`."""
    words = _words(command)
    config_format = _value(words, "--config-format")
    is_vllm = any(re.fullmatch(r"vllm(\.[\w.]+)?", os.path.basename(word)) for word in words)
    return config_format == "mistral" or (is_vllm and config_format in (None, "auto"))


def count_ranks(command: Sequence[str]) -> int:
    words = _words(command)
    sizes = (_value(words, *spellings) or "" for spellings in _PARALLEL)
    return math.prod(int(size) for size in sizes if re.fullmatch(r"[1-9][0-9]{0,5}", size))


def _words(command: Sequence[str]) -> list[str]:
    """Also those within a script for `sh -c`. The engines take `_` in a flag for `-`."""
    words = re.findall(r"""[^\s="';]+""", " ".join(command))
    return [word.replace("_", "-") if word.startswith("--") else word for word in words]


def _value(words: Sequence[str], *flags: str) -> str | None:
    return next((value for flag, value in [*pairwise(words)][::-1] if flag in flags), None)
