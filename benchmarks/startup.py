"""How much of a fetch `streamer run` hides behind start-up: `python -m benchmarks.startup`.

A fresh process imports transformers, loads a model and computes one token. The origin's bandwidth
is set so that sending the model takes 0.7 of the time that this needs from a local folder. It exits
with 1 if `streamer run` takes over 1.15 times as long as the local start.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from safetensors.torch import load_file

from tests.rigs.origin import Handler, start_origin
from tests.rigs.processes import ROOT

from .checkpoints import _llama_shapes, random_checkpoint
from .fingerprint import fingerprint

SHARE, GOAL = 0.7, 1.15
_PIECE_BYTES = 32 << 10  # Small, or a connection that waits for its turn seems stalled.
_ENGINE = """
import sys, time, torch, streamer
from transformers import LlamaForCausalLM
model = streamer.from_pretrained(sys.argv[1])
with torch.no_grad():
    model(torch.tensor([[1]]))
ready = time.monotonic()
from benchmarks.fingerprint import fingerprint
print(ready, fingerprint(dict(model.named_parameters())))
"""


class SharedLink(Handler):
    """All connections share the server's `rate`, and an idle link saves nothing up."""

    turn, free_at, sent = threading.Lock(), 0.0, 0

    def _write(self, body, _):
        for start in range(0, len(body), _PIECE_BYTES):
            piece = memoryview(body)[start : start + _PIECE_BYTES]
            with self.turn:
                begins = max(SharedLink.free_at, time.monotonic())
                SharedLink.free_at = ends = begins + len(piece) / self.server.rate
                SharedLink.sent += len(piece)
            time.sleep(max(0, ends - time.monotonic()))
            self.wfile.write(piece)


def make_model(folder: Path, layers: int) -> Path:
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": layers,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
        "dtype": "bfloat16",
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return random_checkpoint(folder / "model.safetensors", _llama_shapes(layers, 1024, 4096, 256))


def seconds_until_ready(command: list[str], expected: int) -> float:
    started = time.monotonic()
    ready, found = subprocess.check_output(command, cwd=ROOT, text=True).split()
    assert int(found) == expected, "the model's weights differ from the file's"
    return float(ready) - started


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--layers", type=int, default=12, help="each adds 30 MB to 263 MB")
    asked = parser.parse_args()
    engine = [sys.executable, "-c", _ENGINE]
    with tempfile.TemporaryDirectory() as root, start_origin(Path(root), SharedLink) as origin:
        weights = make_model(folder := Path(root, "llama"), asked.layers)
        size, expected = weights.stat().st_size, fingerprint(load_file(weights))
        url, run = f"{origin.url}/llama/", [sys.executable, "-m", "streamer_app", "run"]
        starts = {
            "A local folder": [*engine, str(folder)],
            "The origin, in sequence": [*engine, url],
            "The origin, with `streamer run`": [*run, url, "--", *engine, "{}"],
        }
        local, _, hidden = starts
        seconds_until_ready(starts[local], expected)  # To warm the page cache.
        seconds, sent = {label: [] for label in starts}, dict.fromkeys(starts, 0)
        for _ in range(asked.rounds):
            for label, command in starts.items():
                seconds[label].append(seconds_until_ready(command, expected))
                origin.rate = size / (SHARE * statistics.median(seconds[local]))
                sent[label], SharedLink.sent = max(sent[label], SharedLink.sent), 0
                origin.answers.clear()
    medians = {label: statistics.median(each) for label, each in seconds.items()}
    print(f"{size / 1e6:.0f} MB at {origin.rate / 1e6:.0f} MB/s, in {asked.rounds} rounds.\n")
    print("| Start from | Ready, s | Range | Of the local start | Sent, of the model |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for label, each in seconds.items():
        times = f"{medians[label]:.2f} | {min(each):.2f} to {max(each):.2f}"
        ratios = f"{medians[label] / medians[local]:.2f} | {sent[label] / size:.2f}"
        print(f"| {label} | {times} | {ratios} |")
    print(f"\nThe goal for `streamer run` is at most {GOAL}.")
    return int(medians[hidden] > GOAL * medians[local])


if __name__ == "__main__":
    sys.exit(main())
