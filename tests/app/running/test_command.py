"""What is read from a command, and when its processes are taken to have their weights."""

import json
import time

import pytest

from streamer.protocol.attach import frame
from streamer_app.running.command import count_ranks, reads_consolidated, trusts_code, with_folder
from streamer_app.running.readers import Readers


@pytest.mark.parametrize(
    ("given", "filled"),
    [
        ("{}", "/f"),
        ("--model={}", "--model=/f"),
        ("--lora-modules a={}/adapter", "--lora-modules a=/f/adapter"),
        ("--config {}", "--config /f"),
        ("--hf-overrides {} {}", "--hf-overrides {} /f"),
        ("--model-loader-extra-config={}", "--model-loader-extra-config={}"),
        ('{"model":"{}","a":[{}],"b":{}}', '{"model":"/f","a":[{}],"b":{}}'),
        ('--x={"a":{},"b":"{}/draft"}', '--x={"a":{},"b":"/f/draft"}'),
    ],
)
def test_the_folder_goes_where_it_is_meant(given, filled):
    assert with_folder(["x", *given.split()], "/f") == ["x", *filled.split()]


def test_a_script_keeps_its_empty_objects():
    script = """seen = {}; load("{}", {"a": {}})"""
    assert with_folder(["python", "-c", script], "/f")[2] == """seen = {}; load("/f", {"a": {}})"""
    assert json.loads(with_folder(['["{}"]'], '/"f')[0]) == ['/"f']


def test_an_engines_flags_are_understood():
    assert trusts_code(["sh", "-c", "vllm serve {} --trust_remote_code"])
    assert not trusts_code(["vllm", "--no-trust-remote-code"])
    assert count_ranks(["vllm", "-tp", "2", "--pipeline-parallel-size=3", "-dp", "x"]) == 6
    assert reads_consolidated(["python", "-m", "vllm.entrypoints.openai.api_server"])
    assert not reads_consolidated(["/bin/vllm", "serve", "--config-format=hf"])
    assert not reads_consolidated(["/opt/vllm/bin/python", "-m", "sglang.launch_server"])


def test_weights_are_kept_for_a_slower_rank_and_a_second_read():
    readers = Readers(linger=10, ranks=1, nbytes=100)

    def read(pid, nbytes, ranks):
        with readers.serving(pid) as hear:
            hear(frame(json.dumps({"read": nbytes, "ranks": ranks}).encode()))
            assert not readers.are_done(time.monotonic() + 1e6)
        return [readers.are_done(time.monotonic() + seconds) for seconds in (0, 60, 600)]

    assert read(1, 0, 1) == [False, False, False]
    assert read(2, 1, 1) == [False, False, True]
    assert read(2, 99, 2) == [False, False, True]
    assert read(3, 50, 2) == [False, True, True]
