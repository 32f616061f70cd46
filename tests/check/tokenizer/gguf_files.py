"""GGUF files that hold only a tokenizer, laid out as llama.cpp's converter lays them out."""

import json

import gguf
import numpy as np
import sentencepiece
from gguf import TokenType


def from_json(path, pre):
    """The entries for a byte-level BPE."""
    content = json.loads(path.read_bytes())
    added = {entry["content"]: entry for entry in content["added_tokens"]}
    ids = content["model"]["vocab"] | {token: entry["id"] for token, entry in added.items()}
    tokens = sorted(ids, key=ids.get)

    def kind(token):
        if token not in added:
            return TokenType.NORMAL
        return TokenType.CONTROL if added[token]["special"] else TokenType.USER_DEFINED

    merges = [m if isinstance(m, str) else " ".join(m) for m in content["model"]["merges"]]
    return {
        "tokenizer_model": "gpt2",
        "tokenizer_pre": pre,
        "token_list": tokens,
        "token_types": list(map(kind, tokens)),
        "token_merges": merges,
        "add_bos_token": False,
    }


def from_sentencepiece(path):
    model = sentencepiece.SentencePieceProcessor(str(path))
    numbers = range(model.get_piece_size())

    def kind(number):
        if model.is_unknown(number):
            return TokenType.UNKNOWN
        if model.is_control(number):
            return TokenType.CONTROL
        return TokenType.BYTE if model.is_byte(number) else TokenType.NORMAL

    return {
        "tokenizer_model": "llama",
        "token_list": list(map(model.id_to_piece, numbers)),
        "token_scores": list(map(model.get_score, numbers)),
        "token_types": list(map(kind, numbers)),
        "bos_token_id": model.bos_id(),
        "eos_token_id": model.eos_id(),
    }


def save(path, entries, rows=None):
    """With the writer of llama.cpp's own package. An entry of None is left out."""
    writer = gguf.GGUFWriter(path, "llama")
    for name, value in entries.items():
        if value is not None:
            getattr(writer, f"add_{name}")(value)
    if rows:
        writer.add_tensor("token_embd.weight", np.zeros((rows, 2), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
