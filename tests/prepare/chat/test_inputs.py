"""The shapes and containers of conversations, and records that are none."""

import csv
import gzip
import io
import json

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

import tokenproof
from tests.helpers import codes, rejected, write
from tests.prepare.chat.conversations import (
    CALL,
    TOOL,
    chat,
    lines,
    model_folder,
    refused,
    reply,
    shown,
    user,
)
from tokenproof.inputs.batch import BadRecord
from tokenproof.prepare.chat.settings import ChatSettings
from tokenproof.prepare.chat.shapes.record import ConversationReader

SYSTEM = {"role": "system", "content": "s"}
PAIR = [user("a"), reply("b")]
BARE_CALL = {key: CALL[key] for key in ("type", "function")}


def read(record, **options):
    return ConversationReader(ChatSettings(**options), ("<|im_end|>",))(json.dumps(record))


def messages_of(record, **options):
    return [message.as_json() for message in read(record, **options).messages]


def sharegpt(*pairs):
    return [{"from": role, "value": text} for role, text in pairs]


@pytest.mark.parametrize(
    ("record", "options", "messages"),
    [
        (PAIR, {}, PAIR),
        ({"messages": json.dumps(PAIR), "id": 1, "prompt": "a"}, {}, PAIR),
        ({"messages": PAIR, "system": "s"}, {}, [SYSTEM, *PAIR]),
        ({"messages": [SYSTEM, *PAIR], "system": "s"}, {}, [SYSTEM, *PAIR]),
        (
            {
                "messages": [
                    user([{"type": "text", "text": t} for t in "xy"]),
                    reply("b", name=None),
                ]
            },
            {},
            [user("x\ny"), reply("b")],
        ),
        ({"messages": [user("a"), reply("b", tool_calls=[], thinking="")]}, {}, PAIR),
        (
            {"conversations": sharegpt(("human", "a"), ("gpt", "b")), "system": "s"},
            {},
            [SYSTEM, *PAIR],
        ),
        ({"instruction": "a", "input": "", "output": "b", "system": ""}, {}, PAIR),
        (
            {"Instruction": "x", "Input": "y", "Output": 7, "history": [["a", "b"]]},
            {},
            [*PAIR, user("x\ny"), reply("7")],
        ),
        ({"prompt": "a", "completion": "b"}, {}, PAIR),
        ({"prompt": "a", "completion": "b<|im_end|>\n"}, {}, PAIR),
        ({"prompt": "a", "input": float("nan"), "completion": "b", "system": None}, {}, PAIR),
        ({"instruction": "x", "context": "y", "response": "b"}, {}, [user("x\ny"), reply("b")]),
        ({"prompt": [user("a"), reply("x")], "completion": " y"}, {}, [user("a"), reply("x y")]),
        (
            {"p": "x", "q": "y", "s": "s", "output": "b"},
            {"prompt_field": ["p", "q"], "system_field": "s"},
            [SYSTEM, user("x\n\ny"), reply("b")],
        ),
        (
            {"messages": [user("a"), reply("x", channel="analysis"), reply("b", channel="final")]},
            {},
            [user("a"), reply("b", thinking="x", reasoning_content="x")],
        ),
        ({"prompt": [SYSTEM, user("a")], "completion": [reply("b")]}, {}, [SYSTEM, *PAIR]),
        ({"q": "a", "r": {"t": "b"}}, {"prompt_field": "q", "reply_field": "r.t"}, PAIR),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, {"reply_field": "chosen"}, PAIR),
        ({"prompt": "a", "chosen": PAIR, "rejected": []}, {"reply_field": "chosen"}, PAIR),
    ],
)
def test_shapes(record, options, messages):
    assert messages_of(record, **options) == messages


def test_tools_and_calls_get_one_form():
    as_text = CALL["function"] | {"arguments": json.dumps(CALL["function"]["arguments"])}
    turns = (
        ("human", "a"),
        ("function_call", json.dumps(as_text)),
        ("observation", "9"),
        ("gpt", "b"),
    )
    calling = {
        "role": "assistant",
        "content": None,
        "tool_calls": [BARE_CALL | {"function": as_text}],
    }
    result = {"role": "tool", "content": "9"}
    for record in (
        {"conversations": sharegpt(*turns), "tools": json.dumps([TOOL["function"]])},
        {"messages": [user("a"), calling, result, reply("b")], "tools": [TOOL]},
    ):
        conversation = read(record)
        assert messages_of(record) == [
            user("a"),
            reply("", tool_calls=[BARE_CALL]),
            result,
            reply("b"),
        ]
        assert conversation.tools == [TOOL]
    for none in ([], "[]", "", None):
        assert read({"messages": PAIR, "tools": none}).tools == []


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ("text", "not an object"),
        ({"text": "a"}, "Fields found: text"),
        ({"instruction": "a"}, "no reply"),
        ({"messages": []}, "no known shape"),
        ({"messages": [user("a")]}, "no reply"),
        ({"messages": [user("a"), reply("b", weight=0)]}, "no reply"),
        ({"messages": [user("a"), reply("b", weight=0.5)]}, "0 or 1"),
        ({"messages": [user("a"), reply(" ")]}, "empty reply"),
        ({"messages": [reply("b"), *PAIR]}, "begins with a reply"),
        ({"messages": [{"role": "narrator", "content": "a"}, *PAIR]}, "unknown role 'narrator'"),
        ({"messages": [{"role": "user", "text": "a"}, reply("b")]}, "has no content"),
        ({"messages": [user([{"type": "image_url", "image_url": {}}]), reply("b")]}, "'image_url'"),
        ({"messages": PAIR, "images": ["a.png"]}, "only text"),
        (
            {"messages": [user("a"), reply("", tool_calls=[{"name": "f", "arguments": "{"}])]},
            "not JSON",
        ),
        ({"messages": PAIR, "tools": [{"description": "x"}]}, "has no name"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "preference pair"),
        ({"messages": [user(None), reply("b")]}, "has no content"),
        ({"messages": [SYSTEM, *PAIR], "system": "t"}, "they differ"),
        ({"messages": PAIR * 1001}, "2,000 messages"),
    ],
)
def test_records_that_are_no_conversation(record, cause):
    with pytest.raises(BadRecord) as caught:
        read(record)
    assert cause in caught.value.cause


def write_stream(table, sink):
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write(table)


def as_table(records, write_with):
    write_with(pa.Table.from_pylist(records), sink := io.BytesIO())
    return sink.getvalue()


def as_csv(records):
    writer = csv.writer(text := io.StringIO())
    writer.writerows([["Messages", "tools"], *([json.dumps(r[k]) for k in r] for r in records)])
    return text.getvalue().encode("utf-8-sig")


def calling(name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    tool = {
        "type": "function",
        "function": {"name": name, "parameters": dict.fromkeys(arguments, "text")},
    }
    return {"messages": [user("Zoë"), reply("", tool_calls=[call]), *PAIR], "tools": [tool]}


UNEVEN = [calling("f", x="1"), calling("g", y="2"), {"messages": PAIR, "tools": []}]
CONTAINERS = {
    "a.json": json.dumps(UNEVEN, indent=2).encode("utf-16"),
    "a.jsonl.gz": gzip.compress(lines(UNEVEN).replace("\n", "\r\n\r\n").encode()),
    "a.csv": as_csv(UNEVEN),
    "a.parquet": as_table(UNEVEN, parquet.write_table),
    "wrapped.json": json.dumps({"version": 2, "data": UNEVEN}),
    "indented.json": json.dumps({"data": UNEVEN, "name": "ferries"}, indent=1),
    "padded.jsonl": lines(pa.Table.from_pylist(UNEVEN).to_pylist()),
    "pandas.csv": pd.DataFrame(UNEVEN).to_csv(index=False),
    "a.arrow": as_table(UNEVEN, write_stream),
}


@pytest.fixture(scope="module")
def verbose(tmp_path_factory):
    """Its template prints every key, so a null that a table filled in would show."""
    template = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.role }}:{{ m | tojson(sort_keys=true) }}"
        "<|im_end|>{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    folder = model_folder(tmp_path_factory.mktemp("model"), template)
    tokenproof.prepare_chat(UNEVEN, folder / "plain", folder)
    return folder


@pytest.mark.parametrize("name", [*CONTAINERS, "pandas", "datasets"])
def test_every_container_gives_the_same(name, verbose, tmp_path, out):
    if name == "datasets":
        source = pytest.importorskip("datasets").Dataset(pa.Table.from_pylist(UNEVEN))
    elif name == "pandas":
        source = pa.Table.from_pylist(UNEVEN).to_pandas()
    else:
        source = write(tmp_path / name, CONTAINERS[name])
    tokenproof.prepare_chat(source, out, verbose)
    assert shown(out) == shown(verbose / "plain")


def test_a_bad_record_has_its_file_line_and_cause(model, tmp_path, out, chunk_bytes):
    chunk_bytes(500)
    good = lines([chat("a", "b")]).encode()
    bad = [
        b'{"messages": 1}\n',
        b"{\n",
        good.replace(b"b", b"\xff"),
        good.replace(b"b", b"\\ud800"),
    ]
    source = write(tmp_path / "a.jsonl", good * 20 + b"\n" + good.join(bad))
    first = write(tmp_path / "b.jsonl", good * 20 + b"\n" + bad[0] + bad[1])
    finding = refused(first, out, model, workers=1)
    assert (finding.code, finding.location) == ("bad-conversation", f"{first}, line 22")
    for mode, kept in (("skip", 23), ("repair", 25)):
        report = tokenproof.prepare_chat(
            source, out, model, on_error=mode, overwrite=True, workers=1
        )
        assert report.stats["conversations"] == kept
        assert [(each["line"], each["record"], each["code"]) for each in rejected(out)] == [
            (22, 20, "bad-conversation"),
            (24, 22, "bad-json"),
            (26, 24, "bad-utf8"),
            (28, 26, "lone-surrogate"),
        ]
        assert codes(tokenproof.verify(out, full=True, workers=1)) == []


def test_plain_text_deep_nesting_and_other_columns(model, tmp_path, out):
    assert refused(write(tmp_path / "a.txt", "Hello"), out, model).code == "unsupported-input"
    assert (
        refused(write(tmp_path / "a.jsonl", '{"a":' + "[" * 10**5), out, model).code == "bad-json"
    )
    finding = refused(write(tmp_path / "a.csv", "ask,answer\na,b\n"), out, model)
    assert "ask, answer" in finding.message and "prompt_field" in finding.hint


def test_flags_that_did_nothing(model, out):
    options = {"template_option": ["enable_thinkng=false"], "too_long": "skip"}
    assert codes(tokenproof.prepare_chat([PAIR], out, model, **options)) == ["flag-unused"] * 2


def test_a_column_of_the_type_json_is_decoded_and_keeps_its_nulls(verbose, tmp_path, out):
    datasets = pytest.importorskip("datasets")
    if not hasattr(datasets, "Json"):
        pytest.skip("this release of datasets cannot write such a column")
    records = [calling("f", x=None), {"messages": [user('"Zoë"\n'), reply("b")], "tools": []}]
    features = datasets.Features(
        {"messages": datasets.List(datasets.Json()), "tools": datasets.Json()}
    )
    datasets.Dataset.from_list(records, features).to_parquet(tmp_path / "a.parquet")
    tokenproof.prepare_chat(tmp_path / "a.parquet", out, verbose)
    tokenproof.prepare_chat(records, tmp_path / "plain", verbose)
    assert shown(out) == shown(tmp_path / "plain") and '"x": null' in shown(out)[0]


def test_a_conversation_of_too_many_messages(model, tmp_path, out):
    source = write(tmp_path / "a.jsonl", lines([chat("a", "b"), chat(*"ab" * 1001)]))
    finding = refused(source, out, model)
    assert (finding.code, finding.where.line) == ("conversation-too-large", 2)
    assert "2,000 messages" in finding.message
