"""Peak memory while loading and while generating: python -m benchmarks.memory [ROW ...]

Each row runs in a fresh process. Peaks are the kernel's own high-water mark of the resident set,
which is reset before each phase, so none can fall between samples.
"""

import argparse
import gc
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import torch

import streamer
from benchmarks import checkpoints

MiB = 1 << 20
ROWS = {
    "plain": "load_into a module on meta",
    "in-place": "load_into a module that has its memory already",
    "cast": "load_into a module on meta, as float16",
    "int8": "load_into a module on meta, quantising each projection with torchao as it arrives",
    "int8-after": "for comparison: load in full, and then quantise",
}


def status(field: str) -> int:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def reset_peak() -> int:
    """Returns the resident size that the peak starts again from."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    return status("VmRSS")


def empty_llama(layers: int) -> torch.nn.Module:
    from accelerate import init_empty_weights
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=layers,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.tie_weights()
    return model.eval()


def allocate(model: torch.nn.Module) -> None:
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            setattr(module, name, torch.nn.Parameter(torch.zeros_like(weight, device="cpu")))
    model.tie_weights()


def size_of(model: torch.nn.Module) -> int:
    return sum(
        weight.qdata.nbytes + weight.scale.nbytes if hasattr(weight, "qdata") else weight.nbytes
        for weight in model.parameters()
    )


def loader(row: str, file: Path):
    """Imports happen here, before anything is measured."""
    load_into = streamer.load_into
    if not row.startswith("int8"):
        return lambda model: load_into(model, file, dtype="float16" if row == "cast" else None)
    from torchao.quantization import Int8Tensor, Int8WeightOnlyConfig, PerRow, quantize_

    def int8(name, tensor):
        return Int8Tensor.from_hp(tensor, PerRow()) if name.endswith("_proj.weight") else tensor

    def afterwards(model):
        load_into(model, file)
        quantize_(model, Int8WeightOnlyConfig(), lambda _, name: name.endswith("_proj"))

    return afterwards if row == "int8-after" else lambda m: load_into(m, file, transform=int8)


def measure(row: str, file: Path, layers: int, tokens: int) -> dict:
    """Sizes are in bytes above the process's own, taken after imports and before any weight."""
    model, load = empty_llama(layers), loader(row, file)
    base = reset_peak()
    if row == "in-place":
        allocate(model)
        reset_peak()
    start = time.perf_counter()
    load(model)
    result = {"row": row, "layers": layers, "load_seconds": time.perf_counter() - start}
    result |= {"model": size_of(model), "load_peak": status("VmHWM") - base}
    result["after_load"] = reset_peak() - base
    if tokens:
        prompt = torch.arange(3, 11)[None]
        start = time.perf_counter()
        model.generate(prompt, min_new_tokens=tokens, max_new_tokens=tokens, pad_token_id=0)
        result["tokens_per_second"] = tokens / (time.perf_counter() - start)
        result["generation_peak"] = status("VmHWM") - base
    return result


def line(result: dict, command: str) -> str:
    sizes = [result[name] for name in ("model", "load_peak")]
    sizes += [result["load_peak"] - result["model"], result["after_load"]]
    cells = [result["row"], result["layers"], *(round(size / MiB) for size in sizes)]
    if "generation_peak" in result:
        cells += [round(result["generation_peak"] / MiB), f"{result['tokens_per_second']:.2f}"]
    else:
        cells += ["-", "-"]
    return f"| {' | '.join(map(str, cells))} | `{command}` |"


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.memory",
        description=__doc__,
        epilog="\n".join(f"{row}: {meaning}" for row, meaning in ROWS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="all of them by default")
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=4, help="0 skips generation")
    parser.add_argument("--data", type=Path, default=checkpoints.DEFAULT_FOLDER)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--trial", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if unknown := [row for row in given.rows if row not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}; choose from {', '.join(ROWS)}")
    if given.trial:
        print(json.dumps(measure(given.rows[0], given.trial, given.layers, given.tokens)))
        return
    file = checkpoints.dense(given.data, given.layers)
    flags = [
        f"--{name}={getattr(given, name)}"
        for name in ("layers", "tokens")
        if getattr(given, name) != parser.get_default(name)
    ]
    if not given.json:
        print(
            "| Load | Layers | Model (MiB) | Peak, loading | Above the model | After loading "
            "| Peak, generating | Tokens/s | Command |\n" + "| --- " * 9 + "|"
        )
    for row in given.rows or ROWS:
        command = ["-m", "benchmarks.memory", row, *flags]
        output = subprocess.check_output([sys.executable, *command, "--trial", file], text=True)
        result = json.loads(output.splitlines()[-1])
        shown = json.dumps(result) if given.json else line(result, " ".join(["python", *command]))
        print(shown, flush=True)


if __name__ == "__main__":
    main()
