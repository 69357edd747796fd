"""Train and serve at once: python examples/live_weights.py CHANNEL [STEPS] [MODEL]

This process takes optimiser steps on SmolLM2, and publishes each to CHANNEL, a folder or an s3://
prefix. A second process serves the model and follows the channel. At every version, its logits
must equal the trainer's bit for bit.
"""

import multiprocessing
import sys
from pathlib import Path

import torch
from transformers import AutoTokenizer

import streamer

TEXTS = [
    "A delta holds only the weights that one step changed.",
    "The server stages each version while it answers requests.",
    "Between two requests, it swaps the new weights in.",
]


@torch.no_grad()
def answer(model, tokens):
    return model(torch.tensor([tokens])).logits[0, -1].float().tolist()


def serve(channel, requests):
    requests.recv()  # The first version is there.
    model = streamer.from_pretrained(channel)
    with streamer.follow(model, channel) as follower:
        while request := requests.recv():
            version, tokens = request
            follower.wait(version, timeout=120)  # A server that takes any version leaves this out.
            requests.send((follower.update(), answer(model, tokens)))


def train(channel, steps, source, server):
    model = streamer.from_pretrained(source, dtype="bfloat16")
    tokenizer = AutoTokenizer.from_pretrained(files := streamer.model_folder(source))
    prompt, whole = tokenizer("A delta holds")["input_ids"], model.get_memory_footprint()
    # Mixed precision, at a learning rate that is usual in RL: the optimiser has float32 copies.
    masters = {weight: weight.detach().float() for weight in model.parameters()}
    optimizer = torch.optim.AdamW(masters.values(), lr=1e-6, fused=True)
    with streamer.Publisher(channel, files=files) as publisher:
        for step in range(steps + 1):
            if step:
                tokens = tokenizer(TEXTS[step % len(TEXTS)], return_tensors="pt")["input_ids"]
                model(tokens, labels=tokens).loss.backward()
                for weight, master in masters.items():
                    master.grad, weight.grad = weight.grad.float(), None
                optimizer.step()
                for weight, master in masters.items():
                    weight.data.copy_(master)
            version = publisher.publish(model)
            if not step:
                server.send("start")
            server.send((version, prompt))
            expected = answer(model, prompt)
            if server.recv() != (version, expected):
                sys.exit(f"version {version}: the server's logits differ from the trainer's")
            size = stored_bytes(channel, version)
            print(
                f"version {version}: {size / 1e6:.2f} MB, {size / whole:.2%} of the model; "
                f"the server's logits are the trainer's, and sum to {sum(expected):.1f}",
                flush=True,
            )
    server.send(None)


def stored_bytes(channel, version):
    """Each version is a folder of the channel."""
    if not channel.startswith("s3://"):
        return sum(file.stat().st_size for file in Path(channel).glob(f"v{version:06}-*/*"))
    import botocore.session

    bucket, _, prefix = f"{channel.rstrip('/')}/v{version:06}-".removeprefix("s3://").partition("/")
    s3 = botocore.session.get_session().create_client("s3")
    return sum(it["Size"] for it in s3.list_objects_v2(Bucket=bucket, Prefix=prefix)["Contents"])


def main(channel, steps=3, source="hf://HuggingFaceTB/SmolLM2-135M-Instruct"):
    ours, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context("spawn")
    server = context.Process(target=serve, args=(channel, theirs), daemon=True)
    server.start()
    theirs.close()  # So that a server that dies ends the trainer's wait.
    train(channel, int(steps), source, ours)
    server.join()


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
