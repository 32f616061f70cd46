"""Write a checkpoint of SmolLM2 as a GGUF file of 16 bits.

pip install gguf safetensors torch
python examples/export_gguf.py CHECKPOINT FILE.gguf

For any other model, use convert_hf_to_gguf.py from llama.cpp's repository.
"""

import json
import sys
from pathlib import Path

import gguf
from safetensors.torch import load_file


def read(checkpoint, name):
    return json.loads((checkpoint / name).read_text(encoding="utf-8"))


def add_settings(writer, config):
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])


def add_tokenizer(writer, checkpoint):
    tokenizer = read(checkpoint, "tokenizer.json")
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    vocabulary |= {entry["content"]: entry["id"] for entry in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {entry["content"] for entry in tokenizer["added_tokens"]}
    control, normal = gguf.TokenType.CONTROL, gguf.TokenType.NORMAL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_add_bos_token(False)
    writer.add_token_list(tokens)
    writer.add_token_types([control if token in special else normal for token in tokens])
    writer.add_token_merges([each if isinstance(each, str) else " ".join(each) for each in merges])
    if (template := checkpoint / "chat_template.jinja").exists():
        writer.add_chat_template(template.read_text(encoding="utf-8"))
    else:
        writer.add_chat_template(read(checkpoint, "tokenizer_config.json")["chat_template"])


def add_weights(writer, checkpoint, config):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for name, weights in load_file(checkpoint / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates the two halves of a head together, and llama.cpp neighbours.
            by_half = weights.reshape(-1, 2, head_size // 2, weights.shape[1])
            weights = by_half.swapaxes(1, 2).reshape(weights.shape)
        stored = weights.float() if weights.ndim == 1 else weights.half()
        writer.add_tensor(names.get_name(name.removesuffix(".weight")) + ".weight", stored.numpy())


def export(checkpoint, file, change=lambda writer: None):
    """`change` may alter the header before it is written."""
    writer, config = gguf.GGUFWriter(file, "llama"), read(checkpoint, "config.json")
    add_settings(writer, config)
    add_tokenizer(writer, checkpoint)
    add_weights(writer, checkpoint, config)
    change(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


if __name__ == "__main__":
    export(*map(Path, sys.argv[1:]))
