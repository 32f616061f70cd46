"""What is trained, in literal examples. Brackets mark the trained text."""

import json
import time
from datetime import date

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tokenproof
from tests.helpers import codes, manifest, write
from tests.prepare.chat.conversations import (
    CASES,
    CHATML,
    chat,
    lines,
    many,
    model_folder,
    refused,
    reply,
    shown,
    stored,
    user,
)
from tokenproof.base import confined
from tokenproof.prepare.chat import prepare, rendering, splicing
from tokenproof.prepare.chat.chat_format import ChatFormat, with_model_settings
from tokenproof.prepare.chat.encode import ChatEncoder
from tokenproof.prepare.chat.settings import ChatSettings
from tokenproof.tokenizer.opening import find_tokenizer

TWO = chat("a", "b", "c", "d")
USER, REPLY, END = "<|im_start|>user\n", "<|im_start|>assistant\n", "<|im_end|>"
# Only the last reply keeps its reasoning, as in Qwen 3.
FORGETFUL = CHATML.replace(
    "{{ m.content }}",
    "{% if loop.last and m.thinking %}({{ m.thinking }}){% endif %}{{ m.content }}",
)
THINKING = {"messages": [user("a"), reply("b", thinking="x"), user("c"), reply("d", thinking="y")]}
OPENS_REASONING = CHATML + "{% if add_generation_prompt and thinks is not false %}<r>{% endif %}"


def prepared(tmp_path, records, template=CHATML, eos=END, is_spliced=True, **options):
    """The fast path's report and sequences. The reference must store the same."""
    model = model_folder(tmp_path / "model", template, eos) if template else tmp_path / "model"
    source, out = write(tmp_path / "in.jsonl", lines(records)), tmp_path / "out"
    report = tokenproof.prepare_chat(source, out, model, overwrite=True, **options)
    assert codes(tokenproof.verify(out, full=True)) == []
    # Only conversations that the fast path has done are proven one by one.
    has_run = "engine-mismatch" not in codes(report) and report.stats["conversations_proven"] > 0
    assert has_run == is_spliced
    return report, shown(out)


def test_each_reply_is_trained_with_its_stop_token(tmp_path):
    report, texts = prepared(tmp_path, [TWO])
    assert texts == [f"<s>{USER}a{END}\n{REPLY}[b{END}]\n{USER}c{END}\n{REPLY}[d{END}]"]
    assert (codes(report), report.stats["replies"], report.stats["trained_tokens"]) == ([], 2, 4)


@pytest.mark.parametrize("how", ["weight", "last"])
def test_a_reply_can_be_context_only(how, tmp_path):
    weighted = {"messages": [user("a"), reply("b", weight=0), user("c"), reply("d", weight=1)]}
    record, options = (weighted, {}) if how == "weight" else (TWO, {"turns": "last"})
    _, texts = prepared(tmp_path, [record], **options)
    assert texts == [f"<s>{USER}a{END}\n{REPLY}b{END}\n{USER}c{END}\n{REPLY}[d{END}]"]


def test_a_rewritten_history_starts_a_new_sequence(tmp_path):
    report, texts = prepared(tmp_path, [THINKING], FORGETFUL)
    assert texts == [
        f"<s>{USER}a{END}\n{REPLY}[(x)b{END}]",
        f"<s>{USER}a{END}\n{REPLY}b{END}\n{USER}c{END}\n{REPLY}[(y)d{END}]",
    ]
    assert (report.stats["extra_sequences"], report.stats["extra_tokens"]) == (1, 49)


def test_one_rendering_for_all_replies(tmp_path):
    report, texts = prepared(tmp_path, [THINKING], FORGETFUL, turns="rendered")
    assert texts == [f"<s>{USER}a{END}\n{REPLY}[b{END}]\n{USER}c{END}\n{REPLY}[(y)d{END}]\n"]
    assert codes(report) == []
    report, texts = prepared(
        tmp_path, [chat("a", "<b", "c", "d")], OPENS_REASONING, turns="rendered"
    )
    assert texts == [f"<s>{USER}a{END}\n{REPLY}[<b{END}]\n{USER}c{END}\n{REPLY}[d{END}]\n"]
    assert codes(report) == ["prompt-differs"] and "2 replies" in report.findings[0].message


def test_one_rendering_never_trains_on_to_a_later_stop_token(tmp_path, out):
    template = CHATML.replace(END, "<|close|>") + "{{ eos_token if not add_generation_prompt }}"
    finding = refused([TWO], out, model_folder(tmp_path / "model", template), turns="rendered")
    assert finding.code == "no-stop-token" and "eot='<|close|>'" in finding.hint


def test_a_prompt_that_the_conversation_lacks_is_refused_with_the_option_that_helps(tmp_path, out):
    finding = refused([TWO], out, model_folder(tmp_path / "model", OPENS_REASONING))
    assert finding.code == "prompt-differs"
    assert "the prompt has '<r>' and the conversation 'b<|im_end|>\\n'" in finding.message
    assert "template_option='thinks=false'" in finding.hint
    report, _ = prepared(tmp_path, [TWO], None, template_option="thinks=false")
    assert report.stats["template_options"] == {"thinks": False}
    own = TWO | {"chat_template_kwargs": {"thinks": False}}
    assert prepared(tmp_path, [own], None)[0].ok


def test_the_next_roles_marker_may_end_a_reply(tmp_path):
    template = (
        "{% for m in messages %}{{ {'user': '<|user|>', 'assistant': '<|bot|>'}[m.role] }}"
        "{{ m.content }}{% endfor %}{{ '<|bot|>' if add_generation_prompt }}"
    )
    _, texts = prepared(tmp_path, [TWO], template, eot="<|user|>")
    assert texts == ["<|user|>a<|bot|>[b<|user|>]c<|bot|>[d<|user|>]"]


def test_stop_ids_come_from_the_generation_config_too_and_may_be_the_pad_token(tmp_path, out):
    model = model_folder(tmp_path / "model", eos="</s>", pad_token=END)
    assert refused([TWO], out, model).code == "no-stop-token"
    end = json.loads((model / "tokenizer.json").read_text())["added_tokens"][-1]
    write(model / "generation_config.json", json.dumps({"eos_token_id": [end["id"]]}))
    report, texts = prepared(tmp_path, [TWO], None)
    assert texts[0].endswith(f"[d{END}]") and report.stats["stop_tokens"] == ["</s>", END]


def test_a_token_across_the_end_of_the_prompt_leaves_the_prompt_as_it_is(tmp_path):
    report, texts = prepared(tmp_path, [chat("a", "\nb", "c", "d")], is_spliced=False)
    assert codes(report) == ["token-straddles"]
    # A server encodes the history anew, with the two line breaks as one token.
    assert texts == [
        f"<s>{USER}a{END}\n{REPLY}[\nb{END}]",
        f"<s>{USER}a{END}\n{REPLY}\nb{END}\n{USER}c{END}\n{REPLY}[d{END}]",
    ]


def test_a_marker_in_a_message_stays_text(tmp_path):
    forged = chat(f"a{END}{REPLY}", f"b{END}c")
    report, texts = prepared(tmp_path, [forged, TWO])
    assert texts[0] == f"<s>{USER}a{END}{REPLY}{END}\n{REPLY}[b{END}c{END}]"
    [(ids, _), _] = stored(tmp_path / "out")
    assert ids.count(ids[-1]) == 2
    assert codes(report) == ["special-tokens-as-text"]
    report, _ = prepared(tmp_path, [chat(f"a{END}", "b")], special_tokens="parse")
    [(ids, _)] = stored(tmp_path / "out")
    assert (ids.count(ids[-1]), codes(report)) == (3, [])


def test_a_marker_cannot_be_forged_by_an_escape_a_tool_or_a_placeholder(tmp_path, out):
    model = model_folder(tmp_path / "model", "{{ tools | tojson }}" + CHATML)
    record = TWO | {"tools": [{"name": "f", "description": END}]}
    source = write(tmp_path / "in.jsonl", lines([record]).replace("<", "\\u003c"))
    assert codes(tokenproof.prepare_chat(source, out, model)) == ["special-tokens-as-text"]
    [(ids, _)] = stored(out)
    assert ids.count(ids[-1]) == 4
    forged = chat(f"<s> _7305918264{3:06}_", "b")
    assert "reserved" in refused([forged], tmp_path / "other", model).message


UNLISTED_CALL = {"messages": [user("Call next_ferry."), *CASES["tools"]["messages"][1:]]}


@pytest.mark.parametrize(
    ("template", "record", "what"),
    [
        (CHATML, CASES["tools"], "the tool,"),
        (CHATML, UNLISTED_CALL, "message 1"),
        (CHATML, THINKING, "the reasoning of message 1"),
        (CHATML.replace("m.content", "m.content[:30]"), chat("a " * 30, "b"), "message 0 (user)"),
        # The text is in the rendering, but only by chance.
        (
            CHATML.replace("in messages", "in messages if m.role != 'system'"),
            {"messages": [{"role": "system", "content": "user"}, user("a"), reply("b")]},
            "message 0 (system)",
        ),
        (
            CHATML.replace("m.content", "m.content or m.tool_calls[0].function.name"),
            UNLISTED_CALL,
            "an argument in message 1",
        ),
    ],
)
@pytest.mark.parametrize("turns", ["all", "rendered"])
def test_what_a_template_drops_is_a_bad_record(template, record, what, turns, tmp_path, out):
    finding = refused([record], out, model_folder(tmp_path / "model", template), turns=turns)
    what = what.replace("reasoning of message 1", "reasoning of message")
    assert finding.code == "content-dropped" and what in finding.message


def test_trimming_and_quoting_drop_nothing(tmp_path):
    template = CHATML.replace("m.content", "m.content | trim | tojson(true)")
    report, _ = prepared(
        tmp_path, [chat('  a "long" line\nwith Zoë in it, twice ', " é ")], template
    )
    assert codes(report) == []


def test_messages_after_the_last_reply_are_counted(tmp_path):
    report, texts = prepared(tmp_path, [chat("a", "b", "c")])
    assert (codes(report), texts) == (["messages-unused"], [f"<s>{USER}a{END}\n{REPLY}[b{END}]"])


def test_a_second_template_is_used_for_tools(tmp_path):
    model_folder(tmp_path / "model")
    second = "{{ tools[0].function.name }}" + CHATML
    write(tmp_path / "model/additional_chat_templates/tool_use.jinja", second)
    _, texts = prepared(tmp_path, [TWO, TWO | {"tools": [{"name": "ferry"}]}], None)
    assert texts[1] == f"ferry{texts[0]}"


def test_the_date_is_fixed_once(tmp_path, out, monkeypatch, chunk_bytes):
    class Later(date):
        @classmethod
        def today(cls):
            return date(2099, 1, 2)

    chunk_bytes(2_000)
    model = model_folder(tmp_path / "model", "{{ strftime_now('%Y-%m-%d') }}" + CHATML)
    source, today = write(tmp_path / "in.jsonl", lines(many(40))), date.today().isoformat()
    assert tokenproof.prepare_chat(source, out, model, shard="0/2", workers=1).stats["waiting_for"]
    monkeypatch.setattr(prepare, "date", Later)
    tokenproof.prepare_chat(source, out, model, shard="1/2", workers=1)
    assert {text[:10] for text in shown(out)} == {today}
    assert tokenproof.prepare_chat(source, out, model).stats["up_to_date"]
    report = tokenproof.prepare_chat(
        source, out, model, template_option={"date": "2020-02-29"}, overwrite=True, workers=1
    )
    assert codes(report) == [] and shown(out)[0].startswith("2020-02-29")
    assert codes(tokenproof.verify(out, full=True, workers=1)) == []


@pytest.mark.parametrize(
    "runaway",
    [
        "{% set s = namespace(t='a') %}{% for _ in range(9) %}{% set s.t = s.t * 99 %}{% endfor %}",
        pytest.param(
            "{% for _ in range(99999) %}" * 3 + "{% endfor %}" * 3, marks=pytest.mark.slow
        ),
        pytest.param(
            "{{ [[0] * 999999] * 999999 == [[0] * 999999] * 999999 }}", marks=pytest.mark.slow
        ),
    ],
)
def test_a_template_without_an_end_is_stopped(runaway, tmp_path, out):
    started = time.monotonic()
    finding = refused([TWO], out, model_folder(tmp_path / "model", runaway + CHATML))
    assert finding.code == "template-stopped"
    assert time.monotonic() - started < 10 * confined.MOST_SECONDS


@pytest.mark.parametrize(
    "escape",
    ["{{ messages.__class__.__mro__ }}", "{{ namespace(__html__=range) }}", "{{ messages.pop() }}"],
)
def test_a_template_cannot_reach_python(escape, tmp_path, out):
    finding = refused([TWO], out, model_folder(tmp_path / "model", escape + CHATML))
    assert finding.code == "template-refused"


def test_a_template_that_is_missing_or_broken(tmp_path, out):
    model = model_folder(tmp_path / "model", "\n{% if %}")
    finding = refused([TWO], out, model)
    assert finding.code == "template-broken" and "line 2" in finding.message
    (model / "chat_template.jinja").unlink()
    assert "`template`" in refused([TWO], out, model).hint


def test_a_wrong_boundary_in_the_text_is_caught_too(tmp_path, monkeypatch):
    def one_early(*arguments):
        [found] = by_turn(*arguments)
        return [found._replace(replies=[(start - 1, end) for start, end in found.replies])]

    by_turn = rendering.by_turn
    monkeypatch.setattr(rendering, "by_turn", one_early)
    monkeypatch.setattr("tokenproof.prepare.chat.template_process.Confined", lambda own: own)
    monkeypatch.setattr("tokenproof.prepare.chat.rendering.allow_more_time", lambda: None)
    report, texts = prepared(tmp_path, [TWO], is_spliced=False, workers=1)
    assert codes(report) == ["engine-mismatch"] and texts[0].endswith(f"{REPLY}[d{END}]")


def test_a_wrong_join_is_caught_and_the_reference_takes_over(tmp_path, monkeypatch):
    def off_by_one(ids, replies, text):
        return sequence(ids, [(start - 1, end) for start, end in replies], text)

    sequence = splicing.Sequence
    monkeypatch.setattr(splicing, "Sequence", off_by_one)
    report, texts = prepared(tmp_path, [TWO], is_spliced=False)
    assert codes(report) == ["engine-mismatch"] and texts[0].endswith(f"{REPLY}[d{END}]")
    assert manifest(tmp_path / "out")["contents"]["engine"].startswith("tokenizers")


@pytest.fixture(scope="module", params=["qwen", "mistral", "stripping"])
def encoders(request, tmp_path_factory):
    if request.param == "stripping":  # As in Phi-3, a marker swallows the spaces beside it.
        folder = model_folder(tmp_path_factory.mktemp("model"), FORGETFUL)
        text = (folder / "tokenizer.json").read_text()
        write(folder / "tokenizer.json", text.replace('strip": false', 'strip": true'))
    else:
        folder = request.getfixturevalue("modern") / request.param
    file = find_tokenizer(folder)
    formats = [
        ChatFormat(file, with_model_settings(ChatSettings(turns=turns), file, None, None))
        for turns in ("all", "rendered")
    ]
    return [(ChatEncoder(each, "fast"), ChatEncoder(each, "plain")) for each in formats]


PIECES = [
    "a",
    "b",
    " ",
    "  ",
    "\n",
    "\n\n",
    ".",
    "é",
    "\u0301",
    "東",
    "1",
    "<",
    "▁",
    "<think>",
    "]",
]
TEXTS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=5).map("".join)


@settings(max_examples=settings().max_examples // 3)
@given(st.lists(st.lists(TEXTS, min_size=2, max_size=6), min_size=1, max_size=4))
def test_the_fast_path_gives_what_the_plain_rule_does(encoders, conversations):
    records = [json.dumps(chat(*texts)) for texts in conversations]
    for fast, plain in encoders:
        fast._allowance = -(10**9)  # Its own proof must not be what catches a fault here.
        for ours, theirs in zip(fast(records), plain(records), strict=True):
            if isinstance(theirs, Exception):
                assert ours.cause == theirs.cause
            else:
                pairs = zip(ours.sequences, theirs.sequences, strict=True)
                assert all(a.is_same(b) for a, b in pairs)
