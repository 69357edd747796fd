"""Four processes that run one model through a daemon hold one copy of its weights."""

import json
import re
import sys
from pathlib import Path

import torch

from tests.integrations.reference import TOKENS, load_reference, logits, save_tiny
from tests.rigs.processes import running, wait_until

# The imports take longer than all the rest, so one process makes them and then forks.
SERVERS = """
import json, os, pathlib, sys, torch, streamer
import streamer.integrations.transformers.weights
from transformers import LlamaForCausalLM

source, url, tokens, folder, tiny = sys.argv[1:]
torch.set_num_threads(1)
LlamaForCausalLM.from_pretrained(tiny)(torch.tensor([[1]]))  # Its first load imports much more.
streamer.from_pretrained, streamer.open, streamer.Client
parent_died, parent = os.pipe()
for _ in range(3):
    if not os.fork():
        os.close(parent)
        break

def anonymous():
    status = pathlib.Path("/proc/self/smaps_rollup").read_text()
    return int(status.split("Anonymous:")[1].split()[0]) * 1024

before = anonymous()
model = streamer.from_pretrained(source, via=streamer.Client(url))
with torch.no_grad():
    best = model(torch.tensor(json.loads(tokens))).logits.argmax(-1).tolist()
addresses = [weight.data_ptr() for weight in model.parameters()]
report = pathlib.Path(folder, f"{os.getpid()}.partial")
report.write_text(json.dumps([best, addresses, anonymous() - before]))
report.rename(report.with_suffix(".report"))
os.read(parent_died, 1)
"""


def pss_of_mappings(pid, addresses):
    total = 0
    smaps = Path(f"/proc/{pid}/smaps").read_text()
    for start, stop, pss in re.findall(r"^(\w+)-(\w+) .*?^Pss: +(\d+)", smaps, re.M | re.S):
        if any(int(start, 16) <= address < int(stop, 16) for address in addresses):
            total += int(pss) * 1024
    return total


def test_four_processes_share_one_copy(smollm, daemon, tmp_path):
    reference = load_reference(smollm)
    size = sum(weight.nbytes for weight in reference.parameters())
    tiny = save_tiny(tmp_path / "tiny")
    arguments = [smollm, daemon.url, json.dumps(TOKENS.tolist()), tmp_path, tiny]
    with running([sys.executable, "-c", SERVERS, *arguments], tmp_path / "log") as process:

        def all_ready():
            log = (tmp_path / "log").read_text()
            assert process.poll() is None and "Traceback" not in log, log
            return len(list(tmp_path.glob("*.report"))) == 4

        wait_until(all_ready, 150)
        total, expected = 0, logits(reference)[0, -1].argmax()
        for report in tmp_path.glob("*.report"):
            best, addresses, private = json.loads(report.read_text())
            assert torch.tensor(best)[0, -1] == expected
            assert private < size / 2
            total += pss_of_mappings(report.stem, addresses)
    print(f"PSS of the weights in four processes: {total / size:.3f} of one model")
    assert 0.7 * size < total < 1.05 * size
