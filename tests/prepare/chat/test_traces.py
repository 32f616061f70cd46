"""Long conversations: the shortcuts give what the plain rule does, in linear work."""

import json
import os
import random
import signal

import pytest

import tokenproof
from tests.helpers import codes, rejected, write
from tests.prepare.chat import survey
from tests.prepare.chat.conversations import (
    CALL,
    CHATML,
    TOOL,
    chat,
    lines,
    model_folder,
    refused,
    reply,
    user,
)
from tests.prepare.chat.test_rule import END, FORGETFUL
from tokenproof.base.confined import Confined
from tokenproof.prepare.chat import splicing
from tokenproof.prepare.chat.chat_format import ChatFormat, with_model_settings
from tokenproof.prepare.chat.encode import ChatEncoder
from tokenproof.prepare.chat.reference import PlainRule
from tokenproof.prepare.chat.settings import ChatSettings
from tokenproof.tokenizer.opening import find_tokenizer
from tokenproof.tokenizer.sandbox import Template

TEMPLATES = {
    "plain": CHATML,
    "forgetful": FORGETFUL,
    "numbered": CHATML.replace("{{ m.content", "{{ loop.index if m.role == 'user' }}{{ m.content"),
    "long ago": CHATML.replace("{{ m.content", "{{ '!' if loop.revindex == 21 }}{{ m.content"),
    "cycle": CHATML.replace("{{ m.content", "{{ loop.cycle('x', '', '', '', '') }}{{ m.content"),
    "marker ends": (
        "{% for m in messages %}{{ '<|im_end|>' if m.role == 'user' else '<|bot|>' }}"
        "{{ m.content }}{% endfor %}{{ '<|bot|>' if add_generation_prompt }}"
    ),
}


def trace(replies, seed=0, oddities=()):
    draw, messages = random.Random(seed), []
    for number in range(replies):
        messages += [user(f"ask {number}"), reply(f"say {number}")]
    for oddity in oddities:
        draw.choice(messages[1:-2:2]).update(oddity)
    return {"messages": messages}


def encoder(folder, method, **options):
    file = find_tokenizer(folder)
    settings = with_model_settings(ChatSettings(**options), file, None, None)
    return ChatEncoder(ChatFormat(file, settings), method)


def assert_same_by_every_method(folder, records, turns):
    sources = list(map(json.dumps, records))
    expected = encoder(folder, "plain", turns=turns)(sources)
    for method in ("fast", "sample"):
        for ours, theirs in zip(
            encoder(folder, method, turns=turns)(sources), expected, strict=True
        ):
            if isinstance(theirs, Exception):
                assert ours.cause == theirs.cause
            else:
                pairs = zip(ours.sequences, theirs.sequences, strict=True)
                assert all(a.is_same(b) for a, b in pairs)
    return expected


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr("tokenproof.prepare.chat.template_process.Confined", lambda own: own)


@pytest.mark.parametrize("turns", ["all", "rendered"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_shortcuts_give_what_the_plain_rule_does(name, turns, tmp_path, in_process):
    oddities = [{"content": "\nb"}, {"content": f"b{END}c"}, {"weight": 0}]
    oddities += [{"thinking": "x"}] * (name == "forgetful")
    records = [trace(17 + 5 * seed, seed, oddities[: 2 * seed]) for seed in range(4)]
    expected = assert_same_by_every_method(model_folder(tmp_path, TEMPLATES[name]), records, turns)
    assert not isinstance(expected[0], Exception)


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "llama3_1", "gptoss", "glm4moe"])
def test_agent_traces_under_real_templates(name, modern, tmp_path, in_process):
    survey.model_for(modern / "templates" / f"{name}.jinja", tmp_path)
    thought = {"thinking": "Look it up."} if name in ("qwen3", "gptoss", "glm4moe") else {}
    messages = []
    for number in range(20):
        messages += [user(f"Ferry {number}?")] * (number in (0, 9))
        messages += [reply("", tool_calls=[CALL], **thought), {"role": "tool", "content": "9:05"}]
        messages += [reply("At five past nine.", **thought)] * (number in (8, 19))
    record = {"messages": messages, "tools": [TOOL]}
    [prepared] = assert_same_by_every_method(tmp_path, [record], "all")
    assert sum(len(each.replies) for each in prepared.sequences) == 22


@pytest.mark.parametrize("oddity", [{}, {"content": f"b{END}c"}, {"content": "\nb"}])
@pytest.mark.parametrize("turns", ["all", "rendered"])
@pytest.mark.parametrize("method", ["fast", "sample"])
def test_the_work_grows_in_step(method, turns, oddity, model, in_process, monkeypatch):
    def render(template, variables):
        work["messages"] += len(variables["messages"])
        return real_render(template, variables)

    def end_of_reply(rule, ids, start):
        work["ids"] += len(ids)
        return real_end(rule, ids, start)

    def work_for(replies):
        work.update(messages=0, ids=1)
        record = trace(replies, oddities=[oddity])
        assert encoder(model, method, turns=turns)([json.dumps(record)])[0].sequences
        return dict(work)

    work, real_render, real_end = {}, Template.render, PlainRule._end_of_reply
    monkeypatch.setattr(Template, "render", render)
    monkeypatch.setattr(PlainRule, "_end_of_reply", end_of_reply)
    small, large = work_for(40), work_for(320)
    assert large["messages"] < 16 * small["messages"]
    assert large["ids"] < 10 * 320 * 30


def test_default_verify_trusts_no_fast_path_on_a_long_trace(model, tmp_path, out, monkeypatch):
    def off_by_one(ids, replies, text):
        return sequence(ids, [(start - 1, end) for start, end in replies], text)

    sequence, source = splicing.Sequence, write(tmp_path / "a.jsonl", lines([trace(200)]))
    tokenproof.prepare_chat(source, tmp_path / "sound", model, workers=1)
    monkeypatch.setattr(splicing, "Sequence", off_by_one)
    tokenproof.prepare_chat(source, out, model, workers=1)
    assert codes(tokenproof.verify(tmp_path / "sound", workers=1)) == []
    assert codes(tokenproof.verify(out, workers=1)) == ["mask-differs"]


def test_a_template_that_is_stopped_is_one_bad_record(tmp_path, out):
    greedy = "{{ messages[0].content * 10**10 if 'huge' in messages[0].content }}" + CHATML
    model = model_folder(tmp_path / "model", greedy)
    source = write(tmp_path / "a.jsonl", lines([chat("a", "b"), chat("huge", "b"), chat("c", "d")]))
    finding = refused(source, out, model)
    assert (finding.code, finding.where.line) == ("template-stopped", 2)
    assert tokenproof.prepare_chat(source, out, model, on_error="skip").stats["conversations"] == 2
    assert [each["line"] for each in rejected(out)] == [2]


def test_a_process_that_is_killed_from_outside_is_started_again():
    confined = Confined(abs)
    assert confined(-1) == 1
    os.kill(confined._child.pid, signal.SIGKILL)
    assert confined(-2) == 2
    with pytest.raises(tokenproof.Error) as caught:
        Confined(signal.raise_signal)(signal.SIGKILL)
    assert caught.value.finding.code == "worker-died"
