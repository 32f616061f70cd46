"""Each planted fault, in each kind of data, before each command.

BERT samples and entropies are no documents of ids, so only `verify` and `diff` read them. The last
test holds the other commands to saying so. Their own folders of tests plant their faults.
"""

import json
import re

import numpy as np
import pytest

import tokenproof
from tests.dataset.kinds import CHATS, KINDS, ODD, QUESTION, SEQ_LEN, TEXTS
from tests.helpers import ROOT

TRAIN, VAL = TEXTS[:32], TEXTS[32:]
PLANTED = TRAIN[:5], TRAIN[6:]


def faults(report):
    return [finding.code for finding in report.findings if finding.severity != "note"]


def load(data, _):
    loader = tokenproof.load(data.path, seq_len=SEQ_LEN, batch_size=2, epochs=1, boundaries=True)
    assert sum(len(batch.x) for batch in loader)
    return tokenproof.Report()


def trace(data, _):
    steps = len(tokenproof.load(data.path, seq_len=SEQ_LEN, batch_size=1, epochs=1))
    return tokenproof.trace(data.path, range(steps), SEQ_LEN, 1, **data.options)


def convert(data, _):
    """What matters is that no fault comes out looking sound."""
    output = data.path.with_name("output")
    tokenproof.convert(data.path, output, overwrite=True, **data.options)
    return tokenproof.verify(output, full=True, workers=1)


def read(data, _):
    assert all(each.text for each in tokenproof.open_dataset(data.path, **data.options)["train"])
    return tokenproof.Report()


COMMANDS = {
    "verify": lambda data, _: tokenproof.verify(data.path, workers=1, **data.options),
    "inspect": lambda data, _: tokenproof.inspect(data.path, document=5, **data.options),
    "diff": lambda data, sound: tokenproof.diff(sound.path, data.path),
    "trace": trace,
    "convert": convert,
    "copies": lambda data, _: tokenproof.check_overlap(data.path, workers=1, **data.options),
    "overlap": lambda data, _: tokenproof.check_overlap(
        data.path, [{"question": QUESTION}], workers=1, **data.options
    ),
    "load": load,
    "open_dataset": read,
}


def cut(data):
    data.file.write_bytes(data.file.read_bytes()[:-7])


CUT = "size-mismatch|file-cut|header-mismatch|damaged-input|bad-json"
# The training texts, what is then done to the files, and the codes that each command must give.
# Commands that are not named must stay quiet: to them the data is sound.
FAULTS = {
    "none": (TRAIN, None, {}),
    "a held-out document in train": (
        [*PLANTED[0], VAL[3], *PLANTED[1]],
        None,
        {
            "verify": "val-in-train",
            "convert": "val-in-train",
            "diff": "values-differ",
            "copies": "documents-repeated|val-in-train",
        },
    ),
    "a benchmark's question": (
        [*PLANTED[0], QUESTION, *PLANTED[1]],
        None,
        {"overlap": "benchmark-found", "diff": "values-differ"},
    ),
    "a document that repeats itself": (
        [*PLANTED[0], ODD, *PLANTED[1]],
        None,
        {"trace": "document-odd", "diff": "values-differ"},
    ),
    "a cut file": (TRAIN, cut, dict.fromkeys(COMMANDS, CUT)),
}


def outcome(command, data, sound):
    try:
        return COMMANDS[command](data, sound)
    except tokenproof.Error as error:
        return tokenproof.Report([error.finding])


@pytest.fixture(scope="module", params=KINDS)
def kind(request, tmp_path_factory):
    make = KINDS[request.param]
    return request.param, make, make(tmp_path_factory.mktemp("sound"), TRAIN, VAL)


@pytest.mark.parametrize("fault", FAULTS)
def test_each_command_finds_what_it_is_for_and_nothing_else(kind, fault, tmp_path):
    _, make, sound = kind
    texts, damage, expected = FAULTS[fault]
    data = make(tmp_path, texts, VAL)
    if damage:
        damage(data)
    for command in COMMANDS:
        found = faults(outcome(command, data, sound))
        if command in expected:
            assert found and re.fullmatch(expected[command], found[0]), (command, found)
        else:
            assert found == [], command


def test_every_command_names_the_same_source(kind, tmp_path):
    name, make, _ = kind
    data = make(tmp_path, [*PLANTED[0], f"{QUESTION} {ODD}", *PLANTED[1]], VAL)
    train = tokenproof.open_dataset(data.path, **data.options)["train"]
    [document] = (each for each in train if QUESTION in each.text)
    assert (document.mask is not None) == (name in CHATS)
    source = document.source
    assert source.get("record") == (5 if data.has_sources else None)
    assert source.get("line") == (6 if data.has_manifest else None)

    shown = tokenproof.inspect(data.path, document=document.number, **data.options).stats[
        "document"
    ]
    assert {
        key: value for key, value in shown.get("source", {}).items() if value is not None
    } == source
    traced = next(each for each in trace(data, None).stats["documents"] if "reason" in each)
    [matched] = COMMANDS["overlap"](data, None).stats["examples"]
    for entry in (traced, matched["document"]):
        assert entry.items() >= {"document": document.number, "split": "train", **source}.items()


def test_an_excluded_document_is_neither_trained_nor_converted(kind, out):
    _, _, data = kind
    train = tokenproof.open_dataset(data.path, **data.options)["train"]
    listed = [{"document": 3}]

    def trained(**options):
        loader = tokenproof.load(data.path, seq_len=SEQ_LEN, batch_size=1, epochs=1, **options)
        return sum(int((batch.y != -100).sum()) for batch in loader)

    mask = train[3].mask
    assert trained() - trained(exclude=listed) == (
        len(train[3].ids) if mask is None else mask.sum()
    )
    tokenproof.convert(data.path, out, exclude=listed, **data.options)
    left = tokenproof.open_dataset(out)["train"]
    kept = [each for each in train if each.number != 3]
    assert [each.text for each in left] == [each.text for each in kept]
    assert all(np.array_equal(a.mask, b.mask) for a, b in zip(left, kept, strict=True))


def test_a_manifest_with_a_wrong_count_or_without_a_key(kind, tmp_path):
    data = kind[1](tmp_path, TRAIN, VAL)
    if not data.has_manifest:
        return  # Other tools' files have nothing to plant this in.
    path = data.path / "manifest.json"
    sound = json.loads(path.read_text())
    # Folders of earlier releases lack these.
    for key in sound["contents"].keys() - {"excluded", "fields_left_out"}:
        contents = {name: value for name, value in sound["contents"].items() if name != key}
        path.write_text(json.dumps(sound | {"contents": contents}))
        assert faults(tokenproof.verify(data.path, workers=1)) == ["manifest-damaged"], key
    sound["contents"]["splits"]["val"]["tokens"] += 1
    path.write_text(json.dumps(sound))
    assert faults(tokenproof.verify(data.path, workers=1)) == ["count-mismatch"]


@pytest.mark.parametrize("name", ["tfrecord", "hdf5", "entropy"])
@pytest.mark.parametrize("command", sorted(COMMANDS.keys() - {"verify", "diff"}))
def test_samples_and_entropies_are_no_documents(name, command):
    class Data:
        path, options = ROOT / "tests" / "promises" / "stored" / name, {}

    [finding] = outcome(command, Data, None).findings
    assert (finding.code, finding.hint) == ("not-a-dataset", "verify and diff can read it.")
