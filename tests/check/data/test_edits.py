"""A sound row is edited at random outside its messages' text, and never passes."""

import random
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import tokenproof
from tests.check.data.containers import labelled
from tests.helpers import slow_except
from tests.prepare.chat.conversations import chat, stored
from tests.prepare.chat.survey import model_for

trl = pytest.importorskip("trl")
TEMPLATES = Path(trl.__file__).parent / "chat_templates"
# These print no variable, such as a date, whose text would be free too.
NAMES = ["qwen2_5", "llama3", "gemma", "phi3", "cohere", "qwen3", "mistral"]
# No template has these characters, so each token of a message's text can be told by its id.
TEXTS = ["%%%", "@@", "%@%", "@%@@"]


def edited(ids, mask, draw, text_ids, markers, blank_ids):
    """One token is deleted, doubled, replaced or put in, or its flag is turned."""
    own = [n for n, token in enumerate(ids) if token not in text_ids]
    # A token that is put in beside a text could be a part of that text.
    inner = [n for n in own[:-1] if n + 1 in own and n - 1 in own]
    kind = draw.choice(["delete", "double", "replace", "insert", "turn"])
    place = draw.choice(inner if kind in ("double", "insert") else own)
    ids, mask = list(ids), list(mask)
    if kind == "delete":
        del ids[place], mask[place]
    elif kind == "replace":
        ids[place] = draw.choice([n for n in (*markers, *range(65, 90)) if n != ids[place]])
    elif kind == "turn":
        place = draw.choice([n for n in own[1:] if ids[n] not in blank_ids])
        mask[place] = 1 - mask[place]
    else:
        ids.insert(place, ids[place] if kind == "double" else draw.choice(markers))
        mask.insert(place, mask[place])
    return ids, mask, f"{kind} at {place}"


@pytest.mark.parametrize("name", slow_except(NAMES, "qwen2_5", "llama3"))
def test_no_edit_passes(name, tmp_path):
    tokenizer, _ = model_for(TEMPLATES / f"{name}.jinja", tmp_path)
    record = chat(*TEXTS)
    if name not in ("gemma", "mistral"):  # These join a system message to the user's.
        record["messages"].insert(0, {"role": "system", "content": "%@"})
    options = {"turns": "last"} if name == "qwen3" else {}
    tokenproof.prepare_chat([record], tmp_path / "out", tmp_path, workers=1, **options)
    [(ids, mask)] = stored(tmp_path / "out")
    assert tokenproof.verify([labelled(ids, mask)], tokenizer=tmp_path).ok

    text_ids, blank_ids = set(tokenizer.encode("%@")), set(tokenizer.encode("\n\n \n"))
    markers = sorted(set(ids) & set(AutoTokenizer.from_pretrained(tmp_path).added_tokens_decoder))
    draw = random.Random(name)
    edits = [edited(ids, mask, draw, text_ids, markers, blank_ids) for _ in range(400)]
    # Each edit is a split of its own, so that each gets its own verdict in one run.
    splits = {f"val{n}": [labelled(*edit[:2]) | record] for n, edit in enumerate(edits)}
    report = tokenproof.verify(splits, tokenizer=tmp_path, only="labels,replies,messages")
    faults = [each for each in report.findings if each.severity == "fault"]
    failed = {Path(each.where.file).name for each in faults}
    passed = [edit for n, edit in enumerate(edits) if f"<val{n}>" not in failed]
    assert [(what, tokenizer.decode(ids)) for ids, _, what in passed] == []
