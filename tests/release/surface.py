"""Prints the public surface of the streamer that it imports, as JSON.

    python surface.py DAEMON_URL ORIGIN_URL FOLDER

Run it beside that version's `pyproject.toml`, with a daemon of the same version and an origin that
serves the empty FOLDER. It uses only what a user can, so the same script reads every version.

Each section maps a fact, such as `streamer.load(dtype=)`, to its value. A later version may add
facts, but must keep these. `required` is the exception: it lists what a caller must pass.
"""

import dataclasses
import inspect
import io
import json
import os
import re
import runpy
import socket
import sys
import tomllib
import typing
from contextlib import redirect_stderr, redirect_stdout
from importlib.metadata import EntryPoint
from pathlib import Path
from unittest import mock
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import torch
from prometheus_client.parser import text_string_to_metric_families

import streamer
import streamer.errors

PROTOCOL_METHODS = {
    *("__enter__", "__exit__", "__aenter__", "__aexit__", "__call__"),
    *("__iter__", "__len__", "__getitem__", "__contains__"),
}
# Values that `serve` refuses, each with the text by which its refusal is recognised.
BAD_SETTINGS = {
    "STREAMER_HOST": ("0.0.0.0", "--host"),
    "STREAMER_PORT": ("many", "--port"),
    "STREAMER_PRELOAD": ("[", "--preload"),
    "STREAMER_HOST_MEMORY": ("many", "--host-memory"),
    "STREAMER_GPU_MEMORY": ("many", "--gpu-memory"),
    "STREAMER_CACHE_SIZE": ("many", "--cache-size"),
    "STREAMER_ALLOW": ("[", "--allow"),
    "STREAMER_PEER": ("[", "--peer"),
    "STREAMER_TOKEN_FILE": ("no-such-token", "no-such-token"),
    "STREAMER_MAX_LOADS": ("many", "--max-loads"),
}


def main(daemon_url, origin_url, folder):
    # Ask Typer for help without boxes, since plain help is simpler to parse.
    os.environ["TYPER_USE_RICH"] = "0"
    required = {}
    schema = json.loads(request(daemon_url, "GET", "/openapi.json")[1])
    replies, metrics = use_daemon(daemon_url, Path(folder))
    surface = {
        "library": library_facts(required),
        "errors": error_facts(),
        "commands": command_facts(),
        "variables": variable_facts(origin_url, Path(folder)),
        "routes": route_facts(schema, required),
        "replies": replies,
        "metrics": metric_facts(metrics),
        "packaging": packaging_facts(),
    }
    print(
        json.dumps({**{name: dict(facts) for name, facts in surface.items()}, "required": required})
    )


def library_facts(required):
    yield "streamer.__version__", isinstance(streamer.__version__, str)
    for name in streamer.__all__:
        path, value = f"streamer.{name}", getattr(streamer, name)
        yield path, True
        if inspect.isclass(value) and issubclass(value, BaseException):
            yield f"{path} is the one in streamer.errors", value is getattr(streamer.errors, name)
            continue
        if callable(value):
            yield from call_facts(path, value, required)
        if inspect.isclass(value):
            yield from member_facts(path, value, required)


def call_facts(path, function, required):
    signature = inspect.signature(function)
    parameters = [it for it in signature.parameters.values() if it.name != "self"]
    required[path] = []
    yield f"{path} is async", inspect.iscoroutinefunction(function)
    for position, parameter in enumerate(parameters):
        if parameter.kind is parameter.VAR_KEYWORD:
            yield from keyword_facts(path, resolve(parameter.annotation, function))
            continue
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"{path}({parameter.name}) position", position
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            yield f"{path}({parameter.name}=)", True
        if parameter.default is not parameter.empty:
            yield f"{path}({parameter.name}=) default", repr(parameter.default)
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            required[path].append(parameter.name)
    if not inspect.isclass(function):
        for result in records_in(resolve(signature.return_annotation, function)):
            yield from member_facts(f"{path}()", result, required)


def keyword_facts(path, annotation):
    """The keys of `**options: Unpack[TypedDict]` give the same facts as explicit keywords."""
    if typing.get_origin(annotation) is typing.Unpack:
        for name in typing.get_args(annotation)[0].__annotations__:
            yield f"{path}({name}=)", True
    else:
        yield f"{path} takes any other keyword", True


def member_facts(path, cls, required):
    """A field and a property give the same fact, since a caller reads them alike."""
    if issubclass(cls, tuple):
        yield f"{path} unpacks to", list(cls._fields)
    if dataclasses.is_dataclass(cls):
        yield f"{path} is a dataclass", True
        for field in dataclasses.fields(cls):
            if not field.name.startswith("_"):
                yield f"{path}.{field.name}", True
                for inner in records_in(resolve(field.type, cls)):
                    yield from member_facts(f"{path}.{field.name}", inner, required)
    for name, member in inspect.getmembers(cls):
        if name in PROTOCOL_METHODS:
            yield f"{path}.{name}", True
        elif not name.startswith("_"):
            yield f"{path}.{name}", True
            if inspect.isfunction(member) or inspect.ismethod(member):
                yield from call_facts(f"{path}.{name}", member, required)


def resolve(annotation, owner):
    """Evaluate a quoted annotation, or return None if it names what only a type checker imports."""
    if not isinstance(annotation, str):
        return annotation
    exported = {name: getattr(streamer, name) for name in streamer.__all__}
    try:
        return eval(annotation, vars(typing) | exported | vars(sys.modules[owner.__module__]))
    except NameError:
        return None


def records_in(annotation):
    """Our data classes in a type. Some, such as `load_into`'s result, have no public name."""
    for argument in typing.get_args(annotation):
        yield from records_in(argument)
    is_record = dataclasses.is_dataclass(annotation) or hasattr(annotation, "_fields")
    if is_record and annotation.__module__.startswith("streamer."):
        yield annotation


def error_facts():
    for name, value in inspect.getmembers(streamer.errors, inspect.isclass):
        if issubclass(value, BaseException):
            for base in value.__mro__[1:-2]:
                yield f"streamer.errors.{name} is a {base.__name__}", True
            yield f"streamer.errors.{name}.code", getattr(value, "code", None)


def run_program(program, *arguments):
    """Run a command line in this process, and return all that it prints."""
    output = io.StringIO()
    argv = ["streamer", *arguments]
    with mock.patch("sys.argv", argv), redirect_stdout(output), redirect_stderr(output):
        try:
            program()
        except SystemExit as stop:
            if isinstance(stop.code, str):
                print(stop.code)
    return output.getvalue()


def python_m_streamer_app():
    runpy.run_module("streamer_app", run_name="__main__")


def command_facts(*command):
    path = " ".join(["streamer", *command])
    text = run_program(python_m_streamer_app, *command, "--help")
    for position, entry in enumerate(help_entries(text, "Arguments")):
        yield f"{path} argument {position} repeats", entry.split()[0].endswith("...")
    for entry in help_entries(text, "Options"):
        flags = re.findall(r"-[\w-]+", re.match(r"-[\w-]+((, | / )-[\w-]+)*", entry)[0])
        for flag in flags:
            yield f"{path} {flag}", True
        if variable := re.search(r"env var: (\w+)", entry):
            yield f"{path} {flags[0]} reads {variable[1]}", True
        if default := re.search(r"default: \(?([^;\])]+)", entry):
            yield f"{path} {flags[0]} default", default[1]
    for entry in help_entries(text, "Commands"):
        name = entry.split()[0]
        yield f"{path} {name}", True
        yield from command_facts(*command, name)


def help_entries(text, heading):
    """The entries under one heading of `--help`, each joined into one line."""
    section = re.search(rf"^{heading}:\n((?:  .*\n)+)", text, re.MULTILINE)
    entries = re.split(r"\n  (?=\S)", section[1]) if section else []
    return [" ".join(entry.split()) for entry in entries]


def variable_facts(origin_url, folder):
    """Try the variables that `--help` does not list, and see whether each has an effect."""
    # Give `serve` a port that is taken, so that it still exits if it ignores the bad value.
    with socket.create_server(("127.0.0.1", 0)) as taken:
        safe = {
            "STREAMER_PORT": str(taken.getsockname()[1]),
            "STREAMER_SOCKET": str(folder / "unused.sock"),
        }
        for name, (value, mark) in BAD_SETTINGS.items():
            # The flag wins over the variable, so leave it out when the variable is on trial.
            flags = () if name == "STREAMER_PORT" else ("--port", safe["STREAMER_PORT"])
            with mock.patch.dict(os.environ, safe | {name: value}):
                answer = run_program(python_m_streamer_app, "serve", *flags)
            yield f"streamer serve reads {name}", mark in answer and "in use" not in answer

    for name, value in (("STREAMER_URL", "ftp://"), ("STREAMER_TOKEN_FILE", "no-such-token")):
        with mock.patch.dict(os.environ, {name: value}):
            try:
                streamer.Client()
            except streamer.StreamerError:
                yield f"streamer.Client reads {name}", True

    (folder / "config.json").write_text("{}")
    roots = {"STREAMER_FOLDER_ROOT": str(folder / "root"), "XDG_CACHE_HOME": str(folder / "xdg")}
    with mock.patch.dict(os.environ, roots):
        found = streamer.model_folder(f"{origin_url}/model.safetensors")
    yield "streamer.model_folder reads STREAMER_FOLDER_ROOT", found.is_relative_to(folder / "root")


def route_facts(schema, required):
    for route, operations in schema["paths"].items():
        for method, operation in operations.items():
            # The name of a path's parameter is not sent, so it may change.
            path = f"{method.upper()} {re.sub(r'{[^}]*}', '*', route)}"
            yield path, True
            for parameter in operation.get("parameters", []):
                if parameter["in"] == "query":
                    yield f"{path} ?{parameter['name']}", parameter["schema"].get("default")
            if body := json_schema(operation.get("requestBody", {}), schema):
                required[path] = body.get("required", [])
                yield from field_facts(f"{path} request", body, schema)
                for name, field in body["properties"].items():
                    yield f"{path} request.{name} default", field.get("default")
            for status, reply in operation["responses"].items():
                yield from field_facts(f"{path} {status}", json_schema(reply, schema), schema)


def json_schema(message, schema):
    node = message.get("content", {}).get("application/json", {}).get("schema", {})
    return dereference(node, schema)


def dereference(node, schema):
    return schema["components"]["schemas"][node["$ref"].split("/")[-1]] if "$ref" in node else node


def field_facts(path, node, schema):
    node = dereference(node, schema)
    for choice in node.get("anyOf", []):
        yield from field_facts(path, choice, schema)
    if "items" in node:
        yield from field_facts(f"{path}[]", node["items"], schema)
    for name, field in node.get("properties", {}).items():
        yield f"{path}.{name}", True
        yield from field_facts(f"{path}.{name}", field, schema)


def request(url, method, path, body=None):
    data = body and json.dumps(body).encode()
    asked = Request(url + path, data, {"Content-Type": "application/json"}, method=method)
    try:
        reply = urlopen(asked, timeout=60)
    except HTTPError as refusal:
        reply = refusal
    with reply:
        return reply.status, reply.read()


def use_daemon(url, folder):
    """Call every route. Return the replies' facts, and the metrics while a model is resident.

    The schema leaves out some routes and keys, and some metrics appear only after a load.
    """
    good, damaged = folder / "model.safetensors", folder / "damaged.safetensors"
    streamer.save({"weight": torch.ones(64)}, good)
    damaged.write_bytes(good.read_bytes()[:-1] + b"\xff")
    load = {"source": str(good), "name": "surface", "device": "cpu"}
    facts = []

    def ask(method, path, body=None, case=""):
        status, data = request(url, method, path, body)
        label = f"{method} {path} {case}".strip()
        facts.append((f"{label} status", status))
        if data.startswith((b"{", b"[", b"data: ")) and path != "/openapi.json":
            first_message = data.removeprefix(b"data: ").splitlines()[0]
            facts.extend(key_facts(f"{label} reply", json.loads(first_message)))
        return data

    ask("POST", "/load", load)
    ask("POST", "/load", load | {"wait": False}, "without waiting")
    ask("POST", "/load", load | {"source": str(damaged), "verify": True}, "of a damaged file")
    ask("POST", "/load", load | {"source": str(folder / "absent")}, "of a missing file")
    ask("POST", "/load", load | {"unknown": 1}, "with an unknown field")
    for path in ("/", "/docs", "/openapi.json", "/healthz", "/readyz", "/memory", "/models"):
        ask("GET", path)
    for path in ("", "/events"):
        ask("GET", f"/models/surface{path}")
    for method in ("GET", "HEAD"):
        status, _ = request(url, method, "/models/surface/model.safetensors")
        facts.append((f"{method} /models/surface/model.safetensors status", status))
    metrics = ask("GET", "/metrics").decode()
    ask("DELETE", "/models/surface")
    ask("GET", "/models/surface", case="once unloaded")
    return facts, metrics


def key_facts(path, value):
    if isinstance(value, list):
        for item in value:
            yield from key_facts(f"{path}[]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}", item if key == "code" else True
            yield from key_facts(f"{path}.{key}", item)


def metric_facts(text):
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            # Skip the `_created` samples, which are the Prometheus library's and not ours.
            if not sample.name.endswith("_created"):
                yield sample.name, family.type
                for label in sample.labels:
                    yield f"{sample.name}{{{label}}}", True


def packaging_facts():
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    yield "distribution", project["name"]
    for extra in project["optional-dependencies"]:
        yield f"extra {extra}", True
    programs = {"python -m streamer_app": python_m_streamer_app}
    for name, target in project["scripts"].items():
        programs[f"script {name}"] = EntryPoint(name, target, "console_scripts").load()
    for name, program in programs.items():
        yield f"{name} runs", run_program(program, "--version").strip() == streamer.__version__
    for group, entries in project["entry-points"].items():
        for name, target in entries.items():
            yield (
                f"entry point {group} {name} loads",
                callable(EntryPoint(name, target, group).load()),
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
