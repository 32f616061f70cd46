"""GGUF files without a tokenizer: from a small exporter, and from llama.cpp's own programs."""

import json
import os
import re
import subprocess
import sys
from collections import defaultdict

import gguf
import pytest
import torch
from safetensors.torch import load_file

from examples.export_gguf import add_settings, read
from tests.helpers import require_program

ARCHITECTURES = {"gemma3_text": "gemma3", "qwen3_moe": "qwen3moe"}
# It runs in a process of its own, since a checkout brings its own `gguf` package.
WITH_LLAMA_CPP = """
import runpy, sys
checkout, *folders = sys.argv[1:]
sys.path[:0] = [checkout, checkout + "/gguf-py"]
import conversion
from conversion.base import TextModel

def without_tokenizer(self, vocab_only, prepare=TextModel.prepare_metadata):
    self.set_vocab = lambda: None
    prepare(self, vocab_only)

TextModel.prepare_metadata = without_tokenizer
for folder in folders:
    sys.argv = ["", folder, "--outfile", folder + ".gguf", "--outtype", "f16"]
    sys.argv += ["--no-mtp"] if "qwen3_5" in folder else []
    try:
        runpy.run_path(checkout + "/convert_hf_to_gguf.py", run_name="__main__")
    except Exception as error:
        print(folder, repr(error))
"""


def with_llama_cpp(*folders):
    if not (checkout := os.environ.get("LLAMA_CPP_CHECKOUT")):
        pytest.skip("needs a clone of llama.cpp as LLAMA_CPP_CHECKOUT")
    for folder in folders:  # Gemma's converter counts the tokens.
        tokens = {"model": {"vocab": dict.fromkeys(range(256))}, "added_tokens": []}
        (folder / "tokenizer.json").write_text(json.dumps(tokens))
    words = [sys.executable, "-c", WITH_LLAMA_CPP, checkout, *folders]
    failures = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    assert not failures, failures
    return [folder.with_name(f"{folder.name}.gguf") for folder in folders]


def export(folder, change=lambda tensors: None, architecture=None, **options):
    """`change` may alter the tensors before they are written."""
    config, file = read(folder, "config.json"), folder.with_name(f"{folder.name}.gguf")
    architecture = architecture or ARCHITECTURES.get(config["model_type"], config["model_type"])
    writer = gguf.GGUFWriter(file, architecture, **options)
    rope = config["rope_parameters"]
    add_settings(writer, config | {"rope_parameters": rope.get("full_attention", rope)})
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    tensors = _tensors(folder, architecture, config)
    change(tensors)
    for name, values in tensors.items():
        writer.add_tensor(name, (values.half() if values.ndim > 1 else values.float()).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def _tensors(folder, architecture, config):
    [kind] = (kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, parts = gguf.get_tensor_name_map(kind, config["num_hidden_layers"]), defaultdict(list)
    for name, values in sorted(load_file(folder / "model.safetensors").items()):
        if architecture == "llama" and re.search("[qk]_proj", name):
            halves = values.reshape(-1, 2, config["head_dim"] // 2, values.shape[1])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        if architecture.startswith("gemma") and "norm" in name:
            values = values.float() + 1
        of_all_experts = re.sub(r"experts\.\d+", "experts", name)
        parts[names.get_name(of_all_experts, (".weight", ".bias"))].append(values)
    return {name: torch.stack(own) if own[1:] else own[0] for name, own in parts.items()}


def quantized(file, kind):
    made = file.with_name(f"{file.stem}-{kind}.gguf")
    words = [require_program("llama-quantize"), file, made, kind]
    subprocess.run(words, capture_output=True, check=True)
    return made
