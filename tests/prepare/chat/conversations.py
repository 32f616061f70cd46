"""Conversations to test with, small tokenizers for any template, and reading what was stored."""

import json
import re
from itertools import groupby, pairwise

import numpy as np
import pytest

import tokenproof
from tests.helpers import manifest, write
from tokenproof.tokenizer.byte_level import SYMBOLS

CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_MARKER = re.compile(
    r"<[|｜][^<>\s'\"{}]{1,40}>|<\w+\|>|<(?:start|end)_of_\w+>|</?s>|\[/?[A-Z_]{4,}\]|</?assistant>"
)


def user(text):
    return {"role": "user", "content": text}


def reply(text, **more):
    return {"role": "assistant", "content": text, **more}


def chat(*texts):
    return {"messages": [(reply if n % 2 else user)(text) for n, text in enumerate(texts)]}


def many(count, longest=12):
    """Conversations of one to three exchanges and of many lengths, no two alike."""
    return [
        chat(
            *(
                f"text {n} " + "ab " * ((n * 7 + k * 3) % longest) + "."
                for k in range(2 + n % 3 * 2)
            )
        )
        for n in range(count)
    ]


TOOL = {
    "type": "function",
    "function": {
        "name": "next_ferry",
        "description": "Gives the next departure.",
        "parameters": {
            "type": "object",
            "properties": {"harbour": {"type": "string", "description": "Where it leaves from."}},
            "required": ["harbour"],
        },
    },
}
CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "next_ferry", "arguments": {"harbour": "Ærøskøbing"}},
}
CASES = {
    "one exchange": chat("Is there a ferry tonight?", "Yes, there is one at nine."),
    "several": chat(
        "Is there a ferry?", "Yes, one.", "When does it leave?", "At nine.", "Ta", "Bye"
    ),
    "tools": {
        "messages": [
            user("When is the next ferry?"),
            reply("", tool_calls=[CALL]),
            {"role": "tool", "name": "next_ferry", "tool_call_id": "call00001", "content": "21:05"},
            reply("It leaves at five past nine."),
        ],
        "tools": [TOOL],
    },
    "reasoning": {
        "messages": [
            user("What is 17 times 3?"),
            reply("It is 51.", reasoning_content="Ten threes and seven threes."),
            user("And twice that?"),
            reply("It is 102.", reasoning_content="Double fifty, then double one."),
        ]
    },
}


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def model_folder(folder, template=CHATML, eos="<|im_end|>", merges=("Ċ Ċ", "a b"), **config):
    """A byte-level tokenizer in which each marker of the template is a special token."""
    vocabulary = {
        token: n for n, token in enumerate([*SYMBOLS, *(m.replace(" ", "") for m in merges)])
    }
    special = dict.fromkeys(["<s>", "<pad>", eos, *_MARKER.findall(template)])
    rules = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": False,
    }
    sections = {
        "version": "1.0",
        "added_tokens": [
            {"id": n, "content": token, "special": True, **rules}
            for n, token in enumerate(special, len(vocabulary))
        ],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": list(merges)},
    }
    roles = {"bos_token": "<s>", "eos_token": eos, "pad_token": "<pad>"}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **roles, **config}
    write(folder / "tokenizer.json", json.dumps(sections))
    write(folder / "tokenizer_config.json", json.dumps(settings))
    write(folder / "chat_template.jinja", template)
    return folder


def stored(folder, split="train"):
    """Each sequence as its ids and its mask, read with NumPy alone."""
    ids = np.fromfile(folder / f"{split}.bin", manifest(folder)["contents"]["dtype"])
    mask = np.fromfile(folder / f"{split}.bin.mask", "u1")
    ends = [0, *np.fromfile(folder / f"{split}.bin.index", "<u8").tolist()]
    assert ends[-1] == len(ids) == len(mask)
    return [(ids[a:b].tolist(), mask[a:b].tolist()) for a, b in pairwise(ends)]


def spans(mask):
    place = 0
    for is_trained, run in groupby(mask):
        start, place = place, place + len(list(run))
        if is_trained:
            yield start, place


def shown(folder, split="train"):
    """Each sequence of a `model_folder` tokenizer as text, with what is trained in brackets."""
    sections = json.loads(open(manifest(folder)["tokenizer"]["name"], "rb").read())  # noqa: SIM115
    spelt = {n: bytes(map(SYMBOLS.index, t)) for t, n in sections["model"]["vocab"].items()}
    spelt |= {entry["id"]: entry["content"].encode() for entry in sections["added_tokens"]}
    texts = []
    for ids, mask in stored(folder, split):
        runs = groupby(zip(ids, mask, strict=True), lambda pair: pair[1])
        parts = ((flag, b"".join(spelt[n] for n, _ in run).decode()) for flag, run in runs)
        texts.append("".join(f"[{text}]" if flag else text for flag, text in parts))
    return texts


def refused(inputs, output, tokenizer, **options):
    with pytest.raises(tokenproof.Error) as caught:
        tokenproof.prepare_chat(inputs, output, tokenizer, **options)
    assert not list(output.glob("[!.]*"))
    return caught.value.finding
