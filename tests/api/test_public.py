"""What a user meets in `help()`, in an editor and in a debugger."""

import ast
import asyncio
import inspect
import traceback
from pathlib import Path

import pytest
from torch import nn

import streamer
from tests.rigs.tensors import write

PUBLIC = {name: getattr(streamer, name) for name in [*streamer.__all__, "open"]}
FUNCTIONS = {name: value for name, value in PUBLIC.items() if inspect.isfunction(value)}
FUNCTIONS |= {
    f"Checkpoint.{n}": getattr(streamer.Checkpoint, n) for n in ("read", "stream", "move")
}
LOAD_KEYWORDS = {
    *("device", "dtype", "variant", "include", "exclude", "transform", "verify", "key", "mmap"),
    *("shard", "group", "via", "progress", "config"),
}


def keywords(function):
    parameters = inspect.signature(function).parameters.values()
    return {it.name: it.default for it in parameters if it.kind is it.KEYWORD_ONLY}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_shows_its_keywords_and_an_example(name):
    kinds = [it.kind for it in inspect.signature(FUNCTIONS[name]).parameters.values()]
    # `from_pretrained` passes any others on to transformers.
    assert (inspect.Parameter.VAR_KEYWORD in kinds) == (name == "from_pretrained")
    assert f".{name.rpartition('.')[2]}(" in inspect.getdoc(FUNCTIONS[name]).partition(">>>")[2]


@pytest.mark.parametrize("name", ["load", "aload", "stream", "astream", "load_into", "open"])
def test_each_kind_of_load_has_every_option(name):
    assert keywords(PUBLIC[name]).keys() >= LOAD_KEYWORDS


def test_from_pretrained_has_loads_options_but_shard():
    theirs, ours = keywords(streamer.load), keywords(streamer.from_pretrained)
    assert theirs.items() - ours.items() == {("shard", None)}


def test_every_error_class_is_exported():
    classes = {
        name: value
        for name, value in vars(streamer.errors).items()
        if isinstance(value, type) and issubclass(value, Exception)
    }
    assert len(classes) >= 18 and classes.items() <= PUBLIC.items()


def test_editors_see_the_names_that_exist_at_run_time():
    nodes = ast.walk(ast.parse(Path(streamer.__file__).read_text()))
    assert {it.asname for it in nodes if isinstance(it, ast.alias)} - {None} == PUBLIC.keys()
    assert "open" not in streamer.__all__ and PUBLIC.keys() <= set(dir(streamer))


def read_all(source, **options):
    with streamer.open(source, **options) as opened:
        return opened.read(opened.info.tensors)


def stream_all(source, **options):
    with streamer.open(source, **options) as opened:
        return list(opened.stream(opened.info.tensors))


CALLS = {
    "load": streamer.load,
    "aload": lambda source, **options: asyncio.run(streamer.aload(source, **options)),
    "stream": lambda source, **options: list(streamer.stream(source, **options)),
    "load_into": lambda source, **options: streamer.load_into(nn.Linear(4, 4), source, **options),
    "open and read": read_all,
    "open and stream": stream_all,
}


@pytest.mark.parametrize(
    ("call", "option"),
    [*((c, o) for c in CALLS for o in ("transform", "progress")), ("load_into", "rename")],
)
@pytest.mark.parametrize("kind", [KeyError, TimeoutError, streamer.FormatError])
def test_the_callers_exception_keeps_its_traceback_and_locals(call, option, kind, tmp_path):
    path, raised = write(nn.Linear(4, 4).state_dict(), tmp_path / "m.safetensors"), kind("mine")

    def inner():
        clue = "inner"
        raise raised from ValueError(clue)

    def callback(*_):
        clue = "outer"  # noqa: F841 (the test looks for it)
        inner()

    with pytest.raises(kind) as caught:
        CALLS[call](path, **{option: callback})
    assert caught.value is raised and isinstance(raised.__cause__, ValueError)
    frames = [frame for frame, _ in traceback.walk_tb(raised.__traceback__)]
    assert [frame.f_locals.get("clue") for frame in frames[-2:]] == ["outer", "inner"]
