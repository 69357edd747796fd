"""Start a daemon, have it hold SmolLM2, attach from this process and generate a sentence."""

import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download

import streamer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STREAMER = [sys.executable, "-m", "streamer_app"]


def fetch_model(scratch: Path) -> Path:
    try:
        wanted = ["model.safetensors", "*.json", "merges.txt"]
        folder = Path(snapshot_download(MODEL, allow_patterns=wanted, ignore_patterns=["*/*"]))
        (folder / "model.safetensors").stat()  # Offline, the cache may hold only part of it.
    except Exception as error:
        print(f"Offline: cannot fetch {MODEL} ({type(error).__name__}).")
        print("Using a made-up checkpoint with random weights instead.")
        config = transformers.LlamaConfig(
            hidden_size=256, intermediate_size=512, num_hidden_layers=4, num_attention_heads=4
        )
        transformers.LlamaForCausalLM(config).save_pretrained(scratch)
        return scratch
    return folder


def address_of(daemon: subprocess.Popen[str]) -> str:
    log = []
    for line in daemon.stderr:
        if match := re.search(r"listening on (http://[\d.:]+)", line):
            threading.Thread(target=daemon.stderr.read, daemon=True).start()
            return match[1]
        log.append(line)
    sys.exit("The daemon did not start:\n" + "".join(log))


def generate(folder: Path, client: streamer.Client, device: str) -> str:
    # The parameters are the daemon's own memory: nothing is read or copied.
    model = streamer.from_pretrained(folder, via=client, device=device)
    if not (folder / "tokenizer.json").exists():
        prompt = torch.tensor([[1, 2, 3]], device=device)
        return f"token ids {model.generate(prompt, max_new_tokens=8, do_sample=False)[0].tolist()}"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    question = [{"role": "user", "content": "In one sentence, what is a river?"}]
    prompt = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt", return_dict=True
    ).to(device)
    answer = model.generate(**prompt, max_new_tokens=48, do_sample=False)
    return tokenizer.decode(answer[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    command = [*STREAMER, "serve", "--port", "0"]
    with (
        tempfile.TemporaryDirectory() as scratch,
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as daemon,
    ):
        try:
            folder = fetch_model(Path(scratch))
            url = address_of(daemon)
            print(f"The daemon (process {daemon.pid}) listens on {url}.\n", flush=True)
            subprocess.run([*STREAMER, "load", folder, "--name", "demo", "--url", url], check=True)

            client = streamer.Client(url)
            started = time.perf_counter()
            tensors = client.attach("demo")
            milliseconds = (time.perf_counter() - started) * 1000
            print(f"\nThis process attached {len(tensors)} tensors in {milliseconds:.0f} ms.")
            print("The model says:", generate(folder, client, client.status("demo").device))
        finally:
            daemon.terminate()


if __name__ == "__main__":
    main()
