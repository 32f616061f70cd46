"""The CPU time of `check tokenizer` and `check model`, beside what only loading costs."""

import os
import time
from functools import partial

from measure import print_table
from setting import GPT2, Setting, main

import tokenproof

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def print_cpu_times(title: str, calls: dict[str, partial], rounds: int) -> None:
    """After one call of each, which pays for the imports and downloads."""
    times = {}
    for name, call in calls.items():
        call()
        started = time.process_time()
        for _ in range(rounds):
            call()
        times[name] = (time.process_time() - started) / rounds
    first = next(iter(times.values()))
    print_table(title, ["Call", "CPU s", "Ratio"], [[n, t, t / first] for n, t in times.items()])


def passes_exos_check(name: str) -> bool:
    from transformers import AutoProcessor, AutoTokenizer

    text, decoded = "One sentence, decoded whole and token by token.", set()
    for loader in (AutoTokenizer, AutoProcessor):
        tokenizer = loader.from_pretrained(name)
        ids = tokenizer.encode(text)
        decoded |= {tokenizer.decode(ids), "".join(tokenizer.decode([number]) for number in ids)}
    return decoded == {text}


def tokenizer(setting: Setting) -> None:
    calls = {
        "One sentence through both loaders": partial(passes_exos_check, GPT2),
        "check_tokenizer": partial(tokenproof.check_tokenizer, GPT2),
    }
    print_cpu_times("GPT-2", calls, setting.rounds)


def model(setting: Setting) -> None:
    import onnx
    from huggingface_hub import hf_hub_download

    healthy = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    graph = onnx.load(healthy)
    bias = next(t for t in graph.graph.initializer if t.name == "encoder.layer.4.output.dense.bias")
    bias.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(bias), bias.name))
    onnx.save(graph, broken := setting.scratch / "broken.onnx")
    if tokenproof.check_model(MINILM, broken).findings[0].location != bias.name[:-5]:
        raise SystemExit("The fault was not placed.")
    calls = {
        "A healthy graph": partial(tokenproof.check_model, MINILM, healthy),
        "With a fault to find": partial(tokenproof.check_model, MINILM, broken),
    }
    print_cpu_times("MiniLM", calls, setting.rounds)


if __name__ == "__main__":
    main(__doc__, tokenizer, model)
