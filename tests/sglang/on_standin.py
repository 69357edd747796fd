"""Run by `real_gpu.py`: drives the loader with SGLang's real model code on the stand-in driver.

No engine can start there, since it runs no kernels. It prints what it saw, as JSON.
"""

import json
import sys
from unittest.mock import patch

import torch

from tests.standin.counters import counts

from .rig import build_model, bytes_of

first, second = sys.argv[1:]
with patch.object(torch.cuda, "is_available", lambda: False):  # Or SGLang imports its kernels.
    import sglang.srt.models.qwen3_moe
    import sglang.srt.plugins
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.model_loader.loader import get_model_loader

    sglang.srt.plugins.load_plugins()
    expected = [bytes_of(build_model(folder, "auto")) for folder in (first, second)]
    build_model(first)
    from streamer.integrations.sglang import loader as ours
    from streamer.integrations.sglang import staging


counts()
model, config = built = build_model(first, device="cuda")
torch.cuda.synchronize()
report = {"start": counts(), "start is right": bytes_of(built) == expected[0]}
addresses = [it.data_ptr() for it in model.parameters()]

# The steps of SGLang's `WeightUpdater`, after ours have staged the version.
stager = staging._Stager()
stager.start(type("Runner", (), {"model": model, "model_config": config}), second, None)
config.streamer_held.staged = stager.result.result()
loader = get_model_loader(LoadConfig(load_format="streamer"), config)
counts()
weights = loader._get_weights_iterator(loader.Source.init_new(config, model))
loader.load_weights_and_postprocess(model, weights, torch.device("cuda"))
torch.cuda.synchronize()
report |= {"update": counts(), "update is right": bytes_of(built) == expected[1]}
report["in place"] = addresses == [it.data_ptr() for it in model.parameters()]
# A model that keeps every tensor gets the later ones on the host, and one that drops them does not.
fresh = lambda: ((str(n), torch.empty(100, dtype=torch.uint8, device="cuda")) for n in range(5))  # noqa: E731
report["kept"] = [it.device.type for _, it in list(ours._spilling(fresh(), 250))]
report["dropped"] = [it.device.type for _, it in ours._spilling(fresh(), 250)]
print(json.dumps(report))
