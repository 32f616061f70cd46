"""One planted fault gives one code, whatever holds the data."""

import json
import re

import pytest
from tokenizers import Tokenizer

import tokenproof
from tests import tiny_tokenizers
from tests.check.data.containers import CONTAINERS
from tests.helpers import library_ids, prose, write
from tests.prepare.chat.conversations import model_folder

ASKED = "<s><|im_start|>user\nAdd {} and 2.<|im_end|>\n<|im_start|>assistant\n"
SAID = "⟦It is {}<|im_end|>⟧\n"
# Each replaces text in every row. Brackets mark what is trained.
CHAT_FAULTS = {
    "nothing": (None, "", ""),
    "no role marker": ("format-differs", "<|im_start|>assistant", "assistant"),
    "a doubled role marker": ("format-differs", "<|im_start|>user\n", "<|im_start|>user\n" * 2),
    "another role": ("format-differs", "user", "human"),
    "other separators": ("format-differs", "<|im_end|>\n<", "<|im_end|><"),
    "a doubled line break": ("format-differs", "<|im_end|>\n<", "<|im_end|>\n\n<"),
    "the template twice": ("format-differs", "Add", "<s><|im_start|>user\nAdd"),
    "a second stop token": ("format-differs", "⟧\n", "\n<|im_end|>⟧"),
    "a spelt-out stop token": ("format-differs", "2.<|im_end|>", "2.<|im_⟦⟧end|>"),
    "cut on the left": ("format-differs", "<s><|im_start|>user\nAdd", ""),
    "a prompt at the end": ("format-differs", "⟧\n", "⟧\n<|im_start|>assistant\n<s>"),
    "two BOS": ("double-bos", "<s>", "<s><s>"),
    "no BOS": ("bos-missing", "<s>", ""),
    "an untrained stop token": ("stop-not-trained", "<|im_end|>⟧", "⟧<|im_end|>"),
    "no stop token": ("stop-not-trained", "<|im_end|>⟧\n", "⟧"),
    "a trained role marker": ("prompt-trained", "assistant\n⟦", "⟦assistant\n"),
    "a mask one late": ("mask-off-by-one", "⟦I", "I⟦"),
    "a mask three late": ("mask-starts-late", "⟦It ", "It ⟦"),
    "a hole in the mask": ("mask-differs", " is ", "⟧ is⟦ "),
    "trained padding": ("padding-trained", "⟧\n", "<pad><pad><pad>⟧"),
    "nothing trained": ("nothing-trained", "⟦", ""),
}


def text_faults(bos, end):
    return {
        "nothing": (None, lambda n, ids: ids),
        "an unknown id": ("id-out-of-range", lambda n, ids: [*ids[:-1], *[9999] * (n == 7), end]),
        "no delimiters": ("no-delimiters", lambda n, ids: ids[1:-1]),
        "some lack it": ("delimiters-missing", lambda n, ids: ids[: -1 if n % 9 == 4 else None]),
        "two delimiters": ("delimiter-doubled", lambda n, ids: [*ids, end]),
        "two BOS": ("double-bos", lambda n, ids: [bos, *ids]),
        "some lack BOS": ("bos-missing", lambda n, ids: ids[n % 9 == 4 :]),
        "padding": ("ids-padded", lambda n, ids: [*ids[:-1], *[bos + 1] * 40, end]),
        "truncation": ("documents-truncated", lambda n, ids: [*ids[:-1][:63], end]),
    }


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return model_folder(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    """It puts <s> before each text, and ends documents with </s>."""
    path = tiny_tokenizers.bpe(tmp_path_factory.mktemp("base"), special=("<s>", "<pad>", "</s>"))
    sections = json.loads(path.read_text())
    bos = sections["added_tokens"][0]["id"]
    single = [
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ]
    sections["post_processor"] = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": single,
        "special_tokens": {"<s>": {"id": "<s>", "ids": [bos], "tokens": ["<s>"]}},
    }
    write(path, json.dumps(sections))
    write(path.with_name("tokenizer_config.json"), json.dumps({"eos_token": "</s>"}))
    return path.parent


def row_of(text, model):
    """Ids and a mask, from a text with brackets around what is trained."""
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    ids, mask, is_trained = [], [], False
    for piece in re.split("([⟦⟧])", text):
        if piece in "⟦⟧":
            is_trained = piece == "⟦" if piece else is_trained
        else:
            own = tokenizer.encode(piece).ids
            ids, mask = ids + own, mask + [int(is_trained)] * len(own)
    return ids, mask


def faults(data, model):
    report = tokenproof.verify(data, tokenizer=model, workers=1)
    return [each.code for each in report.findings if each.severity == "fault"]


@pytest.mark.parametrize("name", CHAT_FAULTS)
def test_a_fault_in_chat_rows(name, chat_model, tmp_path):
    code, old, new = CHAT_FAULTS[name]
    texts = [ASKED.format(n) + SAID.format(f"{n + 2}{'!' * n}") for n in range(12)]
    rows = [row_of(text.replace(old, new) if old else text, chat_model) for text in texts]
    found = {}
    for container in CONTAINERS:
        (folder := tmp_path / container.__name__).mkdir()
        found[container.__name__] = faults(container(folder, rows, chat_model), chat_model)
    assert found == dict.fromkeys(found, [code] if code else [])


@pytest.mark.parametrize("name", text_faults(0, 0))
def test_a_fault_in_token_documents(name, base_model, tmp_path):
    documents = library_ids(base_model / "tokenizer.json", prose(0, 60))
    bos = documents[0][0]
    code, change = text_faults(bos, bos + 2)[name]
    rows = [(change(n, [*ids, bos + 2]), None) for n, ids in enumerate(documents)]
    found = {}
    for container in CONTAINERS:
        (folder := tmp_path / container.__name__).mkdir()
        found[container.__name__] = faults(container(folder, rows, base_model), base_model)
    assert found == dict.fromkeys(found, [code] if code else [])
