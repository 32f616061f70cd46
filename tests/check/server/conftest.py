import json
import shutil

import pytest
import torch
from tokenizers import Tokenizer
from transformers import LlamaConfig, LlamaForCausalLM

from examples.export_gguf import export
from tests.check.server.running import llama_server
from tests.helpers import require_program
from tokenproof.tokenizer.opening import find_tokenizer

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def save_model(folder, tokenizer, seed=0):
    """A random model with SmolLM2's tokenizer. It is sure enough of itself for faults to show."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    config = LlamaConfig(
        vocab_size=49152,
        num_attention_heads=2,
        rope_parameters={"rope_type": "default", "rope_theta": 100_000.0},
        tie_word_embeddings=True,
        initializer_range=0.2,
        **sizes,
    )
    model = LlamaForCausalLM(config)
    model.model.norm.weight.data *= 2
    # llama-server fails on a reply that is not valid UTF-8, so the model must write none.
    texts = Tokenizer.from_file(str(tokenizer)).decode_batch([[n] for n in range(49152)])
    model.model.embed_tokens.weight.data[["\ufffd" in text for text in texts]] *= 0.1
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tokenizer.with_name(name), folder)
    return folder


@pytest.fixture(scope="session")
def original(hub, tmp_path_factory):
    tokenizer = hub(SMOLLM2)
    find_tokenizer(SMOLLM2).settings("tokenizer_config.json")
    return save_model(tmp_path_factory.mktemp("original"), tokenizer)


@pytest.fixture(scope="session")
def healthy_file(original, tmp_path_factory):
    return export(original, tmp_path_factory.mktemp("gguf") / "model.gguf")


@pytest.fixture(scope="session")
def healthy(healthy_file):
    require_program("llama-server")
    with llama_server(healthy_file, "--threads", 1) as url:
        yield url


def faults(report):
    return [finding for finding in report.findings if finding.severity == "fault"]


def template_of(folder):
    return json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
