"""The files to serve a model with, and `verify` against a checkpoint."""

import json
import shutil

import pytest
from transformers import AutoTokenizer, GenerationConfig

import tokenproof
from tests.helpers import codes, manifest, write
from tests.prepare.chat.conversations import (
    CHATML,
    chat,
    lines,
    model_folder,
    reply,
    shown,
    stored,
    user,
)
from tests.prepare.chat.test_rule import END, OPENS_REASONING, REPLY, TWO, USER, prepared

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLOSED = "\n" + OPENS_REASONING.replace(END, "<|close|>")


def edit(path, change):
    settings = json.loads(path.read_text())
    change(settings)
    write(path, json.dumps(settings))


def test_the_models_own_format_needs_no_files(model, out):
    report = tokenproof.prepare_chat([TWO], out, model)
    assert not (out / "tokenizer").exists() and "to serve it" not in dict(report.figures.own_rows())


def test_the_files_make_a_checkpoint_serve_the_data(tmp_path, out):
    model = model_folder(tmp_path / "model", CLOSED)
    write(model / "chat_template.jinja", CHATML)
    checkpoint = shutil.copytree(model, tmp_path / "checkpoint")
    source, template = (
        write(tmp_path / "a.jsonl", lines([TWO])),
        write(tmp_path / "t.jinja", CLOSED),
    )
    options = {"template": template, "template_option": {"thinks": False}, "eot": "<|close|>"}
    report = tokenproof.prepare_chat(source, out, model, **options)
    assert "to serve it" in dict(report.figures.own_rows())
    report = tokenproof.verify(out, tokenizer=checkpoint)
    assert codes(report) == ["template-differs", "stop-differs"]

    tokenproof.convert(out, tmp_path / "converted", layout="parquet")
    shutil.copytree(tmp_path / "converted/tokenizer", checkpoint, dirs_exist_ok=True)
    assert codes(tokenproof.verify(out, tokenizer=checkpoint, full=True)) == []
    [(ids, mask)], served = stored(out), AutoTokenizer.from_pretrained(checkpoint)
    prompt = served.apply_chat_template(TWO["messages"][:1], add_generation_prompt=True)
    assert prompt["input_ids"] == ids[: mask.index(1)]
    assert ids[-1] in GenerationConfig.from_pretrained(checkpoint).eos_token_id

    tokenproof.prepare_chat(source, out, model, overwrite=True)
    assert not (out / "tokenizer").exists()


def stop_at(*ids):
    return lambda folder: write(
        folder / "generation_config.json", json.dumps({"eos_token_id": ids})
    )


def template(text):
    return lambda folder: write(folder / "chat_template.jinja", text)


def saved_again(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"pad_token": "<new pad>"})
    tokenizer.save_pretrained(folder)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (saved_again, []),
        (template("{# Tidied. #}" + CHATML.replace("m.content", "m['content']")), []),
        (template(CHATML.replace("m.content", "m.content | trim")), ["template-differs"]),
        (template(CHATML.replace("in messages", "in messages[-9:]")), ["template-differs"]),
        (stop_at(258), ["stop-differs"]),
        (stop_at(260, 10), ["stop-differs"]),
        (stop_at(260, 258), []),
        (
            lambda f: edit(
                f / "tokenizer.json", lambda each: each["model"]["merges"].remove("Ċ Ċ")
            ),
            ["tokenizer-differs"],
        ),
    ],
)
def test_a_checkpoint_is_judged_by_what_it_does(change, expected, model, tmp_path, out):
    tokenproof.prepare_chat(write(tmp_path / "a.jsonl", lines([TWO])), out, model)
    change(checkpoint := shutil.copytree(model, tmp_path / "checkpoint"))
    report = tokenproof.verify(out, tokenizer=checkpoint)
    assert codes(report) == expected
    if expected == ["tokenizer-differs"]:
        assert r"They differ on '\n\n'" in report.findings[0].message


def test_smollm2_loses_its_rule_for_digits_unless_it_gets_the_files(hub, tmp_path, out):
    hub(SMOLLM2)
    source = write(tmp_path / "a.jsonl", lines([chat("How?", "So:\n\n1. Slow down.")]))
    assert codes(tokenproof.prepare_chat(source, out, SMOLLM2)) == ["loader-differs"]
    AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(checkpoint := tmp_path / "checkpoint")
    assert codes(tokenproof.verify(out, tokenizer=checkpoint)) == ["tokenizer-differs"]
    shutil.copytree(out / "tokenizer", checkpoint, dirs_exist_ok=True)
    assert codes(tokenproof.verify(out, tokenizer=checkpoint)) == []
    [(ids, _)], served = stored(out), AutoTokenizer.from_pretrained(checkpoint)
    assert served.encode(served.decode(ids)) == ids


def test_developer_is_system_unless_the_template_knows_it(tmp_path):
    record = {"messages": [{"role": "developer", "content": "s"}, user("a"), reply("b")]}
    assert "<|im_start|>system\ns" in prepared(tmp_path, [record])[1][0]
    knowing = "{{ '!' if messages[0].role == 'developer' }}" + CHATML
    assert "!<s><|im_start|>developer\ns" in prepared(tmp_path, [record], knowing)[1][0]


def test_a_template_that_takes_parts_gets_them(tmp_path):
    record = chat([{"type": "text", "text": text} for text in ("x ", "y")], "b")
    joining = "m.content if m.content is string else m.content | map(attribute='text') | join('+')"
    assert f"{USER}x \ny{END}" in prepared(tmp_path, [record])[1][0]
    template = CHATML.replace("m.content", joining)
    assert f"{USER}x +y{END}" in prepared(tmp_path, [record], template)[1][0]


@pytest.mark.parametrize("turns", ["all", "rendered"])
def test_a_prefill_and_the_replies_in_a_prompt_are_context(turns, tmp_path):
    record = {"prompt": [*TWO["messages"][:3], reply("It is")], "completion": " so."}
    [text] = prepared(tmp_path, [record], turns=turns)[1]
    assert text.rstrip().endswith(f"{REPLY}b{END}\n{USER}c{END}\n{REPLY}It is[ so.{END}]")


def test_a_reply_follows_its_prompt_though_it_makes_the_template_rewrite_the_history(tmp_path):
    template = "{{ '(draft)' if messages[-1].role == 'user' }}" + CHATML
    [text] = prepared(tmp_path, [chat("a", "b")], template)[1]
    assert text == f"(draft)<s>{USER}a{END}\n{REPLY}[b{END}]"


def test_a_template_gets_all_that_transformers_gives(tmp_path, out):
    start = "\ufeff{{ own_token }}{{ dict.fromkeys('aba') | join }}{{ documents[0].text }}"
    model = model_folder(tmp_path / "model", start + CHATML, eos="</s>", own_token="<pad>")
    write(model / "config.json", json.dumps({"eos_token_id": 262}))
    documents = [{"text": "Almanac"}]
    tokenproof.prepare_chat([chat("a", "b") | {"documents": documents}], out, model)
    theirs = AutoTokenizer.from_pretrained(model).apply_chat_template(
        chat("a", "b")["messages"], documents=documents, tokenize=False
    )
    assert shown(out) == [theirs.replace(f"b{END}\n", f"[b{END}]")]
    assert theirs.startswith("\ufeff<pad>abAlmanac") and 262 in manifest(out)["settings"]["eot"]
