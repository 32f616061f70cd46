"""Small tokenizer.json files, built here so that most tests need no download."""

import json

from tests.helpers import write

END = "<|endoftext|>"
_PIECES = ["th", "the", "Ġthe", "an", "and", "Ġand", "in", "Ġin", "ĠĠ", "ĊĊ", "en", "end", "Ġend"]


def _added(tokens):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return [{"id": number, "content": token, "special": True, **flags} for token, number in tokens]


def _save(folder, **sections):
    absent = ["truncation", "padding", "normalizer", "pre_tokenizer", "post_processor", "decoder"]
    description = {"version": "1.0", **dict.fromkeys(absent), **sections}
    return write(folder / "tokenizer.json", json.dumps(description))


def _byte_alphabet():
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    return [chr(code) for code in [*visible, *range(256, 512 - len(visible))]]


def bpe(folder, special=(END,), filler=0, **sections):
    """Byte-level BPE. `filler` unused entries come first, and push the real ids up."""
    tokens = [f"<unused{number}>" for number in range(filler)] + _byte_alphabet()
    merges = []
    for piece in _PIECES:
        cut = next(n for n in range(1, len(piece)) if piece[:n] in tokens and piece[n:] in tokens)
        merges.append([piece[:cut], piece[cut:]])
        tokens.append(piece)
    vocabulary = {token: number for number, token in enumerate([*tokens, *special])}
    level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    return _save(
        folder,
        **{
            "added_tokens": _added((token, vocabulary[token]) for token in special),
            "pre_tokenizer": level,
            "decoder": level,
            "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
            **sections,
        },
    )


def wordpiece(folder, **sections):
    letters = "abcdefghijklmnopqrstuvwxyz0123456789"
    tokens = ["[UNK]", "[CLS]", "[SEP]", "the", "and", *letters, *(f"##{c}" for c in letters)]
    return _save(
        folder,
        added_tokens=_added(zip(tokens[:3], range(3), strict=True)),
        normalizer={
            "type": "BertNormalizer",
            **dict.fromkeys(["clean_text", "handle_chinese_chars", "lowercase"], True),
            "strip_accents": None,
        },
        pre_tokenizer={"type": "BertPreTokenizer"},
        post_processor={"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
        model={
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {token: number for number, token in enumerate(tokens)},
        },
        **sections,
    )


def without_words(folder):
    """Like Llama 2's: a marker goes before the text, and nothing splits it into words."""
    tokens = ["<unk>", "</s>", "▁", *"abcdefghijklmnopqrstuvwxyz", "▁a"]
    return _save(
        folder,
        added_tokens=_added([("</s>", 1)]),
        normalizer={
            "type": "Sequence",
            "normalizers": [
                {"type": "Prepend", "prepend": "▁"},
                {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            ],
        },
        model={
            "type": "BPE",
            "unk_token": "<unk>",
            "vocab": {token: number for number, token in enumerate(tokens)},
            "merges": [["▁", "a"]],
        },
    )
