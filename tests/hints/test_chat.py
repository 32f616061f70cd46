"""The hints about chat data, each followed."""

import shutil
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

from tests.hints.following import Case, after, each_of
from tests.prepare.chat.conversations import CASES as RECORDS
from tests.prepare.chat.conversations import CHATML, chat, lines, model_folder, reply, user

CHAT, SKIP = "prepare chat a.jsonl -o out --tokenizer tok", "--on-error skip"
SHORT, LONG = chat("a", "b"), chat("a", "b " * 50)
FIELDS = "--prompt-field ask --reply-field answer"
OPENS_REASONING = CHATML + "{% if add_generation_prompt and thinks is not false %}<r>{% endif %}"
PASSAGE = "The mill at Orrin was built in 1811."
TWO_REPLIES = chat("a", "b", "c", "d")
WITH_PLAIN_TEMPLATE = after({"plain.jinja": CHATML}, then="--template plain.jinja")


def given(*records, template=CHATML, **settings):
    return [{"a.jsonl": lines(records)}, lambda: model_folder(Path("tok"), template, **settings)]


def table(name, **columns):
    return lambda: parquet.write_table(pa.table(columns), name)


def refusing(condition):
    return f"{{{{ raise_exception('no') if {condition} }}}}{CHATML}"


CASES = [
    Case(
        "its fields with --prompt-field",
        given({"ask": "a", "answer": "b"}),
        CHAT,
        [FIELDS],
        untried=("--on-error",),
    ),
    Case(
        "or choose them with --prompt-field",
        [*given(), table("a.parquet", ask=["a"], say=["b"])],
        CHAT.replace("jsonl", "parquet"),
        ["--prompt-field ask --reply-field say"],
    ),
    Case(
        "name that with --input-format",
        [*given(), {"a.txt": "prompt,completion\na,b\n"}],
        CHAT.replace("jsonl", "txt"),
        ["--input-format csv"],
    ),
    Case(
        "--reply-field chosen",
        given({"prompt": "a", "chosen": "b", "rejected": "c"}),
        CHAT,
        ["--reply-field chosen"],
        untried=("--on-error",),
    ),
    Case(
        "if the reply depends on it",
        given(SHORT, {"prompt": "a", "completion": "b", "Text": PASSAGE, "note": f"{PASSAGE}!"}),
        CHAT,
        ["--ignore-field Text --ignore-field note"],
        untried=("--prompt-field", "--reasoning-field"),
    ),
    Case(
        "if the reply depends on it",
        given({"prompt": "a", "completion": "b", "Text": PASSAGE}),
        CHAT,
        ["--prompt-field Text --prompt-field prompt"],
        untried=("--ignore-field", "--reasoning-field"),
    ),
    Case(
        "to leave such records out",
        given(SHORT | {"label": True}, LONG | {"label": False}),
        CHAT,
        ["--ignore-field label", "--where label=true"],
    ),
    Case(
        "--ignore-field system",
        given(
            {"system": "s", "messages": [{"role": "system", "content": "t"}, *SHORT["messages"]]}
        ),
        CHAT,
        ["--ignore-field system"],
        untried=("--on-error",),
    ),
    Case(
        "--ignore-field documents",
        given(SHORT, SHORT | {"documents": [PASSAGE]}),
        CHAT,
        ["--ignore-field documents", SKIP],
    ),
    Case(
        "eave out --reply-field",
        given(SHORT | {"other": "c"}),
        f"{CHAT} --reply-field other",
        [CHAT],
        untried=("--on-error",),
    ),
    Case(
        "Leave out --pack",
        [*given(SHORT), {"tok/config.json": '{"model_type": "bloom"}'}],
        f"{CHAT} --max-length 99 --pack",
        [CHAT],
    ),
    Case(
        "horten the conversation",
        given(
            SHORT,
            LONG,
            template="{{ messages[-1].content * 2 ** 31 if messages[-1].content[90:] }}" + CHATML,
        ),
        CHAT,
        [WITH_PLAIN_TEMPLATE, SKIP],
    ),
    Case(
        "only the last reply gets its stop token",
        given(
            TWO_REPLIES,
            template=CHATML.replace("<|im_start|>", "#").replace(
                "<|im_end|>", "{{ '<|im_end|>' if loop.last and m.role != 'user' else '.' }}"
            ),
        ),
        f"{CHAT} --turns rendered",
        ["--turns all"],
        untried=("--on-error",),
    ),
    Case("Pass --max-length.", given(SHORT), f"{CHAT} --pack", ["--max-length 99"]),
    Case(
        "a larger --max-length or --too-long truncate",
        given(SHORT, LONG),
        f"{CHAT} --max-length 50",
        ["--max-length 500", "--too-long truncate", SKIP],
    ),
    Case(
        "a larger --max-length",
        given(SHORT, LONG),
        f"{CHAT} --max-length 50 --too-long truncate",
        ["--max-length 500 --overwrite", "--too-long skip --overwrite"],
    ),
    Case(
        "Pass --template with a file",
        [*given(SHORT), lambda: Path("tok/chat_template.jinja").unlink()],
        CHAT,
        [WITH_PLAIN_TEMPLATE],
    ),
    Case(
        "or pass another with --template",
        given(SHORT, template=CHATML + "{{ 'x' * 2 ** 31 }}"),
        CHAT,
        [WITH_PLAIN_TEMPLATE],
    ),
    Case(
        "another template with --template",
        given(SHORT, TWO_REPLIES, template=refusing("messages[2:]")),
        CHAT,
        [WITH_PLAIN_TEMPLATE, SKIP],
    ),
    Case(
        "a template that renders it with --template",
        given(SHORT, RECORDS["reasoning"]),
        CHAT,
        [
            after(
                {"own.jinja": CHATML.replace("{{ m.content", "{{ m.thinking }}{{ m.content")},
                then="--template own.jinja",
            ),
            SKIP,
        ],
    ),
    Case(
        "and serve the model with it too",
        given(SHORT, template=OPENS_REASONING),
        CHAT,
        ["--template-option thinks=false"],
        untried=("--on-error",),
    ),
    Case(
        "--turns rendered to train",
        given(SHORT, template=OPENS_REASONING.replace("thinks is not false", "true")),
        CHAT,
        ["--turns rendered"],
        untried=("--on-error",),
    ),
    Case(
        "--turns all",
        given(
            {"messages": [user("a"), reply("b"), user("c")]},
            template=CHATML.replace("m.content", "m.content ~ m.content | length"),
        ),
        f"{CHAT} --turns rendered",
        ["--turns all"],
        untried=("--on-error",),
    ),
    Case(
        "--eot '",
        given(SHORT, eos="</s>"),
        CHAT,
        ["--eot '<|im_end|>'"],
        untried=("--on-error",),
    ),
    Case(
        "--eot with the token that ends a reply",
        given(SHORT, eos_token=None),
        CHAT,
        ["--eot '<|im_end|>'"],
    ),
    Case(
        "Pass --tokenizer with the model's own",
        [*given(SHORT), f"{CHAT} --layout parquet", lambda: shutil.copy("out/train.parquet", ".")],
        "verify train.parquet",
        ["--tokenizer tok", "--only labels,vocabulary"],
    ),
    Case(
        "If they have another format on purpose",
        [*given(), table("a.parquet", input_ids=[[1, 2, 3]], labels=[[-100, -100, 3]])],
        "verify a.parquet --tokenizer tok",
        ["--only labels,vocabulary"],
    ),
]


@each_of(CASES)
def test_following(case, tmp_path, monkeypatch):
    case.follow(tmp_path, monkeypatch)
