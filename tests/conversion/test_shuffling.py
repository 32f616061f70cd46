"""Shuffles, mixtures and plans on disk, read with NumPy and with other tools' own readers."""

import os
import shutil
from collections import Counter
from itertools import permutations
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tokenproof
from tests.conversion.test_tokens import forge, is_sound, prepared, refused
from tests.helpers import codes, command, manifest, prose, snapshot, stored_ids, write
from tests.prepare.chat.conversations import lines, many, model_folder
from tokenproof.conversion import piles, tokens
from tokenproof.inputs.lookup import RecordLookup

TEXTS = {
    "web": [f"w{text}" for text in prose(1, 600)],
    "code": [f"c{text}" for text in prose(2, 150, 120)],
}


@pytest.fixture(autouse=True)
def small_piles(monkeypatch):
    monkeypatch.setattr("tokenproof.conversion.recipe.PILE_BYTES", 9000)
    monkeypatch.setattr("tokenproof.conversion.recipe._SLICE_BYTES", 0)
    monkeypatch.setattr("tokenproof.conversion.order._DOCUMENTS_AT_ONCE", 200)


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    return [prepared(folder / name, texts) for name, texts in TEXTS.items()]


def convert(paths, out, **options):
    return tokenproof.convert(paths, out, **{"workers": 1} | options)


def texts_in(folder):
    stream = b"".join(path.read_bytes() for path in sorted(folder.glob("train*.bin")))
    return [each.decode() for each in stream.split(b"\xff")[:-1]]


def shares_of_web(texts, stretches):
    is_web = np.repeat([text[0] == "w" for text in texts], [len(t.encode()) + 1 for t in texts])
    return [part.mean() for part in np.array_split(is_web, stretches)]


def test_no_document_is_lost_or_doubled_and_each_keeps_its_line(both, out):
    convert(both, out, shuffle=True)
    texts = texts_in(out)
    assert sorted(texts) == sorted(TEXTS["web"] + TEXTS["code"])
    assert all(0.45 < share < 0.85 for share in shares_of_web(texts, 5))
    assert is_sound(out)
    for text, document in zip(texts, tokenproof.open_dataset(out)["train"], strict=True):
        name = os.path.basename(document.source["file"]).removesuffix(".jsonl")
        assert TEXTS[name][document.source["line"] - 1] == text
    traced = tokenproof.trace(out, 0, 64, 2, shuffle=False).stats["documents"][0]
    assert traced["line"] == int(texts[0].split()[1]) + 1


def test_every_order_is_as_likely(tmp_path):
    from tokenproof.conversion.order import keys_of

    def order(seed):
        keys = [keys_of(np.arange(2), seed, part, 0) for part in (0, 1)]
        return tuple(np.concatenate(keys).argsort())

    seen = Counter(map(order, range(4800)))
    chi_squared = sum((seen[each] - 200) ** 2 / 200 for each in permutations(range(4)))
    assert chi_squared < 50  # One in a thousand, at 23 degrees of freedom.
    two = [prepared(tmp_path / name, [f"{name}0", f"{name}1"]) for name in "ab"]
    convert(two, tmp_path / "out", shuffle=True, seed=7)
    assert texts_in(tmp_path / "out") == [["a0", "a1", "b0", "b1"][n] for n in order(7)]


@pytest.mark.parametrize("mixture", [{"shuffle": True}, {"weights": [1, 3], "tokens": 2e5}])
def test_the_order_depends_only_on_the_seed(mixture, both, tmp_path, monkeypatch):
    def order(name, **options):
        convert(both, tmp_path / name, **mixture, **options)
        return texts_in(tmp_path / name)

    first = order("a")
    assert order("b", workers=2) == order("c", part_size="20kB", workers=2) == first
    assert order("d", seed=1) != first
    monkeypatch.setattr("tokenproof.conversion.recipe.PILE_BYTES", 1 << 26)
    assert order("e") == first


def test_the_shares_hold_in_every_tenth_and_a_small_source_is_repeated_by_epochs(both, out):
    report = convert(dict(zip(both, [0.4, 0.6], strict=True)), out, tokens=160e3)
    texts, (web, code) = texts_in(out), report.stats["mixture"]
    assert shares_of_web(texts, 10) == pytest.approx([0.4] * 10, abs=0.02)
    assert abs(report.stats["tokens"] - 160e3) < 500
    assert web["tokens"] + code["tokens"] == report.stats["tokens"]
    assert f"{code['epochs']:.2f} epochs of {both[1]}" in str(report)
    own = [text for text in texts if text[0] == "c"]
    assert 2 < code["epochs"] < 3
    assert sorted(own[:150]) == sorted(own[150:300]) == sorted(TEXTS["code"])
    assert own[:150] != own[150:300]
    assert len(set(own[300:])) == len(own[300:])
    assert is_sound(out)


def test_weights_alone_repeat_nothing_and_tokens_alone_are_a_sample(both, tmp_path):
    convert(both, tmp_path / "mixed", weights={both[1]: 1, both[0]: 1})
    texts = texts_in(tmp_path / "mixed")
    assert set(texts) > set(TEXTS["code"]) and len(set(texts)) == len(texts)
    convert(both[0], tmp_path / "sample", tokens=20_000)
    numbers = [int(text.split()[1]) for text in texts_in(tmp_path / "sample")]
    assert len(set(numbers)) == len(numbers)
    assert 250 < np.mean(numbers) < 350
    assert is_sound(tmp_path / "sample")


def test_a_plan_gives_its_phases_in_turn_and_held_out_splits_whole(tmp_path, out):
    for name, texts in TEXTS.items():
        prepared(tmp_path / name, texts, val=0.1)
    phase = "[[phase]]\ntokens = {}\nseq_len = 10\ndata = {{ {} }}\n"
    text = phase.format(30_000, "web = 1") + phase.format(30_000, "web = 1, code = 3")
    assert command("convert", write(tmp_path / "plan.toml", text), "-o", out).returncode == 0
    texts = texts_in(out)
    assert shares_of_web(texts, 4) == pytest.approx([1, 1, 0.25, 0.25], abs=0.03)
    assert len(set(texts)) == len(texts)
    held_out = [stored_ids(tmp_path / name, "val") for name in TEXTS]
    assert stored_ids(out, "val") == held_out[0] + held_out[1]
    assert is_sound(out)


@settings(max_examples=15)
@given(
    st.lists(st.lists(st.integers(0, 3000), min_size=1, max_size=12), min_size=1, max_size=3),
    st.sampled_from([None, 4000, 40_000]),
    st.sampled_from([None, 100, 5000]),
    st.sampled_from(["bin", "llmc", "megatron"]),
)
def test_any_sizes(tmp_path_factory, lengths, total, part_size, layout):
    folder, sources = tmp_path_factory.mktemp("any"), []
    for number, own in enumerate(lengths):
        texts = [f"{number} {place} " + "x" * length for place, length in enumerate(own)]
        sources.append(prepared(folder / str(number), texts, layout=["bin", "llmc"][number % 2]))
    part_size = part_size and max(part_size, (total or sum(map(sum, lengths))) // 20)
    options = {"tokens": total, "part_size": part_size, "layout": layout}
    convert(sources, folder / "out", shuffle=True, **options)
    stored = Counter(each.text for each in tokenproof.open_dataset(folder / "out")["train"])
    assert max(stored.values()) - min(stored.values()) <= 1
    assert total or list(stored.values()) == [1] * sum(map(len, lengths))
    assert is_sound(folder / "out")


def test_datatrove_and_llmc_read_the_parts(both, tmp_path):
    from datatrove.utils.dataset import DatatroveFolderDataset

    options = {"weights": [3, 1], "tokens": 1e5, "part_size": "50kB"}
    convert(both, tmp_path / "plain", **options)
    expected = np.frombuffer(b"\xff".join(map(str.encode, texts_in(tmp_path / "plain"))), "u1")
    convert(both, tmp_path / "ds", layout="datatrove", **options)
    rows = DatatroveFolderDataset(str(tmp_path / "ds"), 0, "*.ds", token_size=2)
    assert len(rows) == len(expected) + 1
    assert [int(rows[n]["input_ids"][0]) for n in range(0, len(expected), 97)] == [*expected[::97]]
    convert(both, tmp_path / "llmc", layout="llmc", **options)
    shards = sorted((tmp_path / "llmc").glob("*.bin"))
    ids = [np.fromfile(path, "<u2", offset=1024) for path in shards]
    assert [np.fromfile(path, "<i4", 3)[2] for path in shards] == list(map(len, ids))
    assert len(ids) == 4 and np.ptp(list(map(len, ids))) < 1000
    assert np.concatenate(ids)[1:].tolist() == expected.tolist()


def test_parts_without_a_shuffle_keep_the_order(both, tmp_path, out):
    val = prepared(tmp_path / "val", prose(3, 50), val=0.3)
    convert([*both, val], out, part_size="30kB")
    assert texts_in(out)[:750] == TEXTS["web"] + TEXTS["code"]
    assert sorted(path.name for path in out.glob("*.bin"))[-2:] == [
        "train_000004.bin",
        "val_000005.bin",
    ]
    assert is_sound(out)


def stopped_at_part(number, monkeypatch, *arguments, **options):
    def write_part(self, own, out):
        if own == number:
            raise KeyboardInterrupt
        return real(self, own, out)

    real = tokens.TokenConversion.write_part
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tokens.TokenConversion, "write_part", write_part)
        convert(*arguments, **options)


def test_shards_and_a_stopped_run_give_the_same_bytes(both, tmp_path, monkeypatch):
    options = {"shuffle": True, "part_size": "25kB"}
    convert(both, whole := tmp_path / "whole", **options)
    for shard in ("2/3", "0/3", "1/3"):
        report = convert(both, tmp_path / "shards", shard=shard, **options)
    assert report.stats["waiting_for"] == []
    assert snapshot(tmp_path / "shards") == snapshot(whole)

    stopped_at_part(3, monkeypatch, both, out := tmp_path / "stopped", **options)
    cut, changed, gone, *_ = sorted(out.glob(".tokenproof/*/runs/*"))
    cut.write_bytes(cut.read_bytes()[:100])
    content = bytearray(changed.read_bytes())
    content[-len(content) // 5] ^= 1
    changed.write_bytes(content)
    gone.unlink()
    assert convert(both, out, **options).stats["reused_pieces"] == 3
    assert snapshot(out) == snapshot(whole)
    assert convert(both, out, **options).stats["up_to_date"]


def test_parts_of_a_damaged_source_are_not_kept_once_it_is_restored(both, tmp_path, monkeypatch):
    source, options = shutil.copytree(both[0], tmp_path / "a"), {"shuffle": True, "part_size": 2e4}
    data, times = source / "train.bin", (source / "train.bin").stat()
    data.write_bytes((sound := data.read_bytes()).replace(b"Doc", b"Dog"))
    os.utime(data, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert refused(source, tmp_path / "out", workers=1, **options).code == "hash-mismatch"
    data.write_bytes(sound)
    os.utime(data, ns=(times.st_atime_ns, times.st_mtime_ns))
    convert(source, tmp_path / "out", **options)
    assert sorted(texts_in(tmp_path / "out")) == sorted(TEXTS["web"])


def test_each_run_of_a_source_is_read_once(both, out, monkeypatch):
    read, real = Counter(), piles.Piles._from_source

    def counted(self, run, own):
        read[run.number] += 1
        return real(self, run, own)

    monkeypatch.setattr(piles.Piles, "_from_source", counted)
    convert(both, out, shuffle=True)
    assert len(read) > 10 and set(read.values()) == {1}


def test_in_a_bucket(both, tmp_path):
    bucket = f"memory://{tmp_path.name}"
    convert(both[0], f"{bucket}/source")
    convert(f"{bucket}/source", f"{bucket}/shuffled", shuffle=True, part_size="40kB")
    convert(both[0], tmp_path / "local", shuffle=True)
    stored = tokenproof.open_dataset(f"{bucket}/shuffled")["train"]
    assert [each.text for each in stored] == texts_in(tmp_path / "local")


def test_a_shuffled_folder_is_converted_again_with_exclusions(both, tmp_path):
    convert(both[1], tmp_path / "a", tokens=1e5, exclude=[{"document": 3}])
    assert set(texts_in(tmp_path / "a")) == set(TEXTS["code"]) - {TEXTS["code"][3]}
    convert(tmp_path / "a", tmp_path / "b", layout="llmc", exclude=[{"document": 0}])
    convert(tmp_path / "b", tmp_path / "c", tokens=5e4, pack=True, max_length=200)
    assert all(is_sound(tmp_path / name) for name in "abc")


def test_a_long_document_that_is_repeated(tmp_path, out, monkeypatch):
    monkeypatch.setattr("tokenproof.conversion.verify.SLICE_ITEMS", 3000)
    convert(prepared(tmp_path / "long", ["ab " * 9000, "c"]), out, tokens=81_009)
    assert Counter(map(len, texts_in(out))) == {27_000: 3, 1: 3}
    assert is_sound(out)


@pytest.mark.parametrize("options", [{}, {"pack": True, "max_length": 400}, {"layout": "parquet"}])
def test_conversations_keep_their_masks(options, tmp_path, out):
    def sequences(folder):
        documents = tokenproof.open_dataset(folder)["train"]
        return [(each.ids.tolist(), each.mask.tolist(), each.source["line"]) for each in documents]

    chats, source = write(tmp_path / "chats.jsonl", lines(many(300))), tmp_path / "chats"
    tokenproof.prepare_chat(chats, source, model_folder(tmp_path / "model"), workers=1, **options)
    convert(source, out, shuffle=True)
    assert sorted(sequences(out)) == sorted(sequences(source))
    assert [line for _, _, line in sequences(out)[:30]] != [n for _, _, n in sequences(source)[:30]]
    assert manifest(out)["settings"]["pack"] == ("pack" in options)
    assert is_sound(out)


@pytest.mark.parametrize(
    ("name", "dtype", "code"),
    [("train.bin", "u1", "ids-differ"), ("train.sources", "<i8", "count-mismatch")],
)
def test_verify_finds_a_fault_in_a_mixture(name, dtype, code, both, out):
    convert(both, out, weights=[1, 3], tokens=1e5)
    forge(out, name, 40, 9, dtype)
    assert codes(tokenproof.verify(out, full=True, workers=1)) == [code]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"seed": 1}, "is for shuffle=True"),
        ({"weights": [1]}, "one number for each path"),
        ({"weights": [1, 0]}, "positive"),
        ({"weights": [1, 10**400]}, "paths with weights"),
        ({"tokens": float("nan")}, "from 1 to"),
        ({"tokens": 1}, "so few tokens"),
        ({"tokens": 1e15}, "100,000 times"),
        ({"part_size": 1}, "100,000 parts"),
        ({"shuffle": True, "shard": "0/2"}, "only if it has parts"),
        ({"part_size": "1MB", "pack": True, "max_length": 64}, "for token files"),
        ({"pack": True, "max_length": 10**30}, "max_length"),
        ({"layout": "parquet"}, "pack=True"),
    ],
)
def test_refusals(options, cause, both, out):
    assert cause in str(refused(both, out, **options))


def test_another_seed_is_another_job(both, out):
    convert(both, out, shuffle=True)
    with pytest.raises(tokenproof.Error, match="another job"):
        convert(both, out, shuffle=True, seed=1)


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_loop_over_sources_parses_the_input_a_few_times(is_shuffled, tmp_path, chunk_bytes):
    chunk_bytes(10_000)
    folder = prepared(tmp_path / "data", [f"Text {number}." for number in range(3000)])
    if is_shuffled:
        convert(folder, folder := tmp_path / "shuffled", shuffle=True)
    documents, real = tokenproof.open_dataset(folder)["train"], RecordLookup._described
    with mock.patch.object(RecordLookup, "_described", autospec=True, side_effect=real) as parsed:
        for each in documents:
            assert (each.source["record"] + 1, each.text) == (
                each.source["line"],
                f"Text {each.source['record']}.",
            )
    assert parsed.call_count < 50


def test_a_line_break_in_an_inputs_name_starts_no_line(tmp_path, out):
    tokenproof.prepare_tokens(write(tmp_path / "a\nOK.txt", "Text."), out)
    assert "\nOK" not in str(tokenproof.inspect(out))
