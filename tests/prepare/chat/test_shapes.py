"""Properties: every shape and container gives the same ids, and no field is lost unnamed."""

import json

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

import tokenproof
from tests.helpers import codes, write
from tests.prepare.chat.conversations import (
    CHATML,
    chat,
    lines,
    model_folder,
    refused,
    reply,
    shown,
    user,
)
from tests.prepare.chat.test_inputs import read
from tokenproof.inputs.batch import BadRecord

SENTENCE = "The mill at Orrin was built in 1811 and burnt down twice."
PIECES = ["a", "Zoë", " b", "\nc", '"', "'", ",", "東京", "None", "7", "\\", "{x}"]
TEXTS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join)
CHATS = st.tuples(TEXTS, st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=3))


def turns(pairs, roles, message):
    return [message(*each) for pair in pairs for each in zip(roles, pair, strict=True)]


def openai(system, pairs, content=str):
    def message(role, text):
        return {"role": role, "content": content(text)}

    return [message("system", system), *turns(pairs, ("user", "assistant"), message)]


def in_every_shape(system, pairs):
    *history, (prompt, answer) = pairs
    history = list(map(list, history))
    gemini = turns(pairs, ("user", "model"), lambda r, text: {"role": r, "parts": [{"text": text}]})
    sharegpt = turns(pairs, ("human", "gpt"), lambda role, text: {"from": role, "value": text})
    first, *later = [{"input": a, "output": b} for a, b in pairs]
    return [
        {"messages": openai(system, pairs)},
        {"messages": [{"role": "developer", "content": system}, *openai(system, pairs)[1:]]},
        {"messages": openai(system, pairs, lambda text: [{"type": "text", "value": text}])},
        {
            "system": system,
            "messages": openai(system, pairs, lambda text: [{"type": "text", "text": text}])[1:],
        },
        {"systemInstruction": {"parts": [{"text": system}]}, "contents": gemini},
        {"system": system, "conversations": sharegpt},
        {"system": system, "conversation": [{"human": a, "assistant": b} for a, b in pairs]},
        {"conversation": [{"system": system, **first}, *later]},
        {"system": system, "history": history, "query": prompt, "response": answer},
        {"system": system, "history": history, "instruction": prompt, "output": answer},
        {"system_prompt": system, "history": history, "question": prompt, "response": answer},
    ]


def save_in_every_container(records, folder):
    as_text = [
        {key: value if isinstance(value, str) else json.dumps(value) for key, value in one.items()}
        for one in records
    ]
    write(folder / "a.jsonl", lines(records))
    write(folder / "b.json", json.dumps(records, indent=2))
    write(folder / "c.json", json.dumps({"name": "ferries", "data": records}))
    write(folder / "d.jsonl", lines(each["messages"] for each in records[:3]))
    for number, record in enumerate(records):
        parquet.write_table(pa.Table.from_pylist([record]), folder / f"e{number}.parquet")
    # Gemini's system instruction is an object, which a cell of text cannot show.
    pd.DataFrame(records[:4] + records[5:]).to_csv(folder / "f.csv", index=False)
    pd.DataFrame(as_text[:4] + as_text[5:]).to_csv(folder / "g.csv", index=False)
    return sorted(folder.glob("[a-g]*"))


@settings(max_examples=max(3, settings().max_examples // 12))
@given(CHATS)
def test_every_shape_and_container_gives_the_same_ids(model, tmp_path_factory, conversation):
    folder, records = tmp_path_factory.mktemp("shapes"), in_every_shape(*conversation)
    files = save_in_every_container(records, folder)
    report = tokenproof.prepare_chat(files, folder / "out", model, workers=1, turns="rendered")
    tokenproof.prepare_chat(records[:1], folder / "one", model, turns="rendered")
    assert set(shown(folder / "out")) == set(shown(folder / "one"))
    assert report.stats["conversations"] >= 5 * len(records)
    assert report.stats["fields_left_out"] == []


def objects_in(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [value] * isinstance(value, dict) + [each for one in inner for each in objects_in(one)]


@given(
    CHATS,
    st.text("abcdefgh_XY", min_size=3, max_size=8),
    st.sampled_from([False, 0, True, "false", SENTENCE, [SENTENCE], {"inner": False}]),
    st.randoms(),
)
def test_an_unknown_field_is_refused_or_named(conversation, name, value, random):
    record = random.choice(in_every_shape(*conversation))
    holder = random.choice(objects_in(record))
    holder[name] = value
    try:
        assert name in read(record).left_out
    except BadRecord as bad:
        assert repr(name) in bad.cause
        assert name in read(record, ignore_field=[name]).left_out


@pytest.mark.parametrize(
    ("record", "code"),
    [
        ({"messages": [user("a") | {"attachment": SENTENCE}, reply("b")]}, "field-unknown"),
        ({"prompt": "a", "completion": "b", "Absatz": SENTENCE}, "field-unknown"),
        ({"prompt": "a", "completion": "b", "材料": "奥林的磨坊建于一八一一年。"}, "field-unknown"),
        ({"prompt": "a", "completion": "b", "kto_tag": False}, "bad-example"),
        (chat("a", "b") | {"Correct": False}, "bad-example"),
        (chat("a", "b") | {"label": "negative"}, "bad-example"),
        ({"prompt": "a", "completion": "b", "options": ["x", "y"]}, "field-unknown"),
        (chat("a", "b") | {"documents": [SENTENCE]}, "content-dropped"),
    ],
)
@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_a_field_that_may_matter_is_refused(record, code, form, model, tmp_path, out):
    source = write(tmp_path / f"a.{form}", lines([record]))
    if form == "parquet":
        parquet.write_table(pa.Table.from_pylist([record]), source)
    assert refused(source, out, model).code == code


def test_harmless_fields_are_named_in_the_summary(model, out):
    about = {"id": 0, "source": "web", "score": 0, "category": "ferries", "correct": True}
    about |= {"blockchain": True, "flagged": False, "summary": SENTENCE}
    messages = [user("a") | {"name": "Ann"}, reply("b", created_at=0)]
    report = tokenproof.prepare_chat([{"messages": messages, "prompt": "a", **about}], out, model)
    expected = sorted([*about, "prompt", "name", "created_at"])
    assert (codes(report), report.stats["fields_left_out"]) == ([], expected)
    assert "fields left out" in dict(report.figures.summary([]).rows)


def test_a_key_that_the_template_reads_is_passed_on(tmp_path, out):
    template = CHATML.replace("{{ m.content", "{{ m.get('aside', '') }}{{ m.content")
    records = [{"messages": [user("a") | {"aside": SENTENCE}, reply("b")]}]
    report = tokenproof.prepare_chat(records, out, model_folder(tmp_path / "model", template))
    assert SENTENCE in shown(out)[0] and report.stats["fields_left_out"] == []


@pytest.mark.parametrize(
    "flag",
    [{"loss": False}, {"train": 0}, {"trainable": "false"}, {"loss_scale": 0.0}, {"masked": True}],
)
def test_flags_against_training(flag):
    messages = read({"messages": [user("a"), reply("b", **flag), user("c"), reply("d")]}).messages
    assert [message.is_trained for message in messages] == [False, False, False, True]


def test_tool_use_in_every_shape():
    call = {"name": "tide", "arguments": {"port": "Oban"}}
    expected = [
        user("a"),
        reply("", tool_calls=[{"type": "function", "function": call}]),
        {"role": "tool", "content": '{"at": 9}'},
        reply("b"),
    ]
    anthropic = [
        reply([{"type": "tool_use", "name": "tide", "input": call["arguments"]}]),
        user([{"type": "tool_result", "content": '{"at": 9}'}]),
    ]
    gemini = [
        {"role": "model", "parts": [{"functionCall": {"name": "tide", "args": call["arguments"]}}]},
        {"role": "user", "parts": [{"functionResponse": {"response": {"at": 9}}}]},
    ]
    swift = [
        {"role": "tool_call", "content": json.dumps(call)},
        {"role": "tool_response", "content": '{"at": 9}'},
    ]
    for middle in (anthropic, gemini, swift):
        messages = read(
            {"messages": [user("a"), *middle, reply("b")], "tools": [{"name": "tide"}]}
        ).messages
        assert [message.as_json() for message in messages] == expected


TIDE = {"name": "tide", "description": "Next tide", "parameters": {"type": "object"}}
TIDE_CALL = {"name": "tide", "arguments": {"port": "Oban"}}
CALLING = {
    "messages": [user("a"), reply("", tool_calls=[{"type": "function", "function": TIDE_CALL}])],
    "tools": [TIDE],
}
WITH_SYSTEM = {"messages": [{"role": "system", "content": "s"}, user("a"), reply("b")]}
THOUGHT = {"messages": [user("a"), reply("b", reasoning_content=SENTENCE)]}
BEDROCK = {
    "messages": [
        user([{"text": "a"}]),
        reply([{"toolUse": {"name": "tide", "input": TIDE_CALL["arguments"]}}]),
    ],
    "toolConfig": {
        "tools": [
            {
                "toolSpec": {
                    "name": "tide",
                    "description": "Next tide",
                    "inputSchema": {"json": TIDE["parameters"]},
                }
            }
        ]
    },
}
COHERE = {
    "messages": [
        {"role": role, "content": text}
        for role, text in (("System", "s"), ("User", "a"), ("Chatbot", "b"))
    ]
}


@pytest.mark.parametrize(
    ("record", "options", "same_as"),
    [
        ({"question": "a", "answer": "b"}, {}, chat("a", "b")),
        ({"input": [user("a")], "output": "b"}, {}, chat("a", "b")),
        ({"prompt": "a", "reasoning": SENTENCE, "response": "b"}, {}, THOUGHT),
        ({"prompt": "a", "cot": SENTENCE, "response": "b"}, {"reasoning_field": "cot"}, THOUGHT),
        (
            {"query": "a", "answers": json.dumps([TIDE_CALL]), "tools": json.dumps([TIDE])},
            {"prompt_field": "query", "reply_field": "answers"},
            CALLING,
        ),
        (BEDROCK, {}, CALLING),
        (COHERE, {}, WITH_SYSTEM),
        (
            {"messages": CALLING["messages"], "chat_template_kwargs": {"tools": [TIDE]}},
            {},
            CALLING,
        ),
        (chat("a", "b") | {"chat_template_kwargs": {"custom_instructions": "s"}}, {}, WITH_SYSTEM),
    ],
)
def test_common_shapes_give_the_plain_conversation(record, options, same_as, tmp_path):
    template = "{{ tools | tojson }}" + CHATML.replace(
        "{{ m.content", "{{ m.get('reasoning_content') }}{{ m.get('tool_calls') }}{{ m.content"
    )
    model = model_folder(tmp_path / "model", template)
    tokenproof.prepare_chat([record], tmp_path / "a", model, **options)
    tokenproof.prepare_chat([same_as], tmp_path / "b", model)
    assert shown(tmp_path / "a") == shown(tmp_path / "b")


@pytest.mark.parametrize(
    "record",
    [
        {"messages": CALLING["messages"], "metadata": {"tools": [TIDE]}},
        chat("<image>\nWhat is this?", "b"),
        chat("a", "b") | {"chat_template_kwargs": {"persona": SENTENCE}},
    ],
)
def test_a_conversation_that_shows_a_gap_is_refused(record, model, out):
    assert "ignore_field" in refused([record], out, model).hint


def test_a_verdict_is_not_skipped(model, out):
    records = [chat("a", "b") | {"label": label} for label in (1, 0)]
    finding = refused(records, out, model, on_error="skip")
    assert (finding.code, "where=" in finding.hint, "skip" in finding.hint) == (
        "bad-example",
        True,
        False,
    )
