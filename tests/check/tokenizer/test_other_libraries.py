"""Against transformers, SentencePiece and tiktoken themselves, and on real tokenizers."""

import json

import pytest
import tokenizers

import tokenproof
from tests import tiny_tokenizers
from tests.check.tokenizer import folders
from tests.check.tokenizer.folders import faults
from tests.conftest import from_hub
from tests.helpers import codes, command, write
from tokenproof.tokenizer.hub import Repository

transformers = pytest.importorskip("transformers", exc_type=ImportError)
GPT2, T5 = "openai-community/gpt2", "google-t5/t5-small"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def check(name, **options):
    return from_hub(lambda: tokenproof.check_tokenizer(name, **options))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (GPT2, set()),
        ("google-bert/bert-base-uncased", set()),
        ("openai/whisper-tiny", set()),
        ("google/flan-t5-small", {"loader-ids-differ"}),
        ("sentence-transformers/all-MiniLM-L6-v2", {"stored-truncation", "stored-padding"}),
        ("facebook/bart-large-cnn", {"id-out-of-range"}),
    ],
)
@pytest.mark.slow
def test_real_tokenizers_have_exactly_their_known_faults(name, expected):
    report = check(name)
    assert set(faults(report)) == expected
    assert report.stats["loaders"] == ["AutoTokenizer", "AutoProcessor"]
    assert len(report.stats["commit"]) == 40


@pytest.mark.slow
def test_smollm2s_findings_are_ranked_by_the_users_text():
    documents = [{"text": text} for text in ("a\n\n1", "b  2", "plain", "bell\x04")]
    report = check(SMOL, text=documents)
    assert list(faults(report)) == ["loader-ids-differ", "bytes-missing", "pad-is-eos"]
    assert [row["share"] for row in report.stats["affected"][:2]] == [0.5, 0.25]
    found = faults(report)["loader-ids-differ"]
    assert (found.where.field, len(found.expected["text"])) == ("pre_tokenizer", 3)
    loaded = transformers.AutoTokenizer.from_pretrained(SMOL)
    assert loaded.encode(found.actual["text"]) == found.actual["ids"] != found.expected["ids"]


@pytest.mark.slow
def test_t5_agrees_with_its_sentencepiece_model_and_not_with_a_changed_copy(tmp_path, hub):
    model = from_hub(lambda: Repository(T5).file("spiece.model"))
    report = check(T5, against=model)
    assert report.ok
    assert {"unigram-tie", "next-line-differs", "decode-clean-up"} <= set(codes(report))
    changed = json.loads(hub(T5).read_text()) | {"normalizer": {"type": "Lowercase"}}
    path = write(tmp_path / "changed.json", json.dumps(changed))
    assert "ids-differ" in faults(check(path, against=model))


@pytest.mark.slow
def test_fairseqs_numbering_is_no_fault(tmp_path, hub):
    file = json.loads(hub(T5).read_text())
    vocab = file["model"]["vocab"]
    vocab[:3] = [["<s>", 0.0], ["<pad>", 0.0], ["</s>", 0.0], ["<unk>", 0.0]]
    file["model"]["unk_id"], file["post_processor"] = 3, None
    numbers = {piece: number for number, (piece, _) in enumerate(vocab)}
    for entry in file["added_tokens"]:
        entry["id"] = numbers[entry["content"]]
    path = write(tmp_path / "shifted.json", json.dumps(file))
    report = check(path, against=Repository(T5).file("spiece.model"))
    assert report.ok
    assert "ids-shifted" in codes(report)


def test_against_tiktoken(tmp_path):
    import tiktoken
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    path = tiny_tokenizers.bpe(tmp_path)
    *tokens, end = json.loads(path.read_text())["model"]["vocab"]
    byte_of = {symbol: byte for byte, symbol in bytes_to_unicode().items()}
    ranks = {bytes(map(byte_of.get, token)): rank for rank, token in enumerate(tokens)}

    def encoding():
        special = {end: len(tokens)}
        options = {"pat_str": GPT2_PATTERN, "mergeable_ranks": ranks, "special_tokens": special}
        return tiktoken.Encoding("tiny", **options)

    assert check(path, against=encoding()).ok
    del ranks[b" end"]
    assert faults(check(path, against=encoding()))["ids-differ"].expected["text"] == " end"


def test_a_class_that_rebuilds_the_pipeline(tmp_path):
    folder = folders.chat(tmp_path)
    folder.settings["tokenizer_class"] = "Qwen2Tokenizer"
    assert "PreTrainedTokenizerFast" in faults(folder.check())["loader-ids-differ"].hint


def test_a_class_that_hides_a_broken_decoder(tmp_path):
    folder = folders.chat(tmp_path)
    folder.settings["tokenizer_class"], folder.file["decoder"] = "GPT2Tokenizer", None
    assert {"round-trip", "loader-decodes-differently"} <= set(faults(folder.check()))


def test_a_pad_token_that_only_the_settings_add(tmp_path):
    folder = folders.chat(tmp_path)
    folder.settings["pad_token"], folder.config["vocab_size"] = "[PAD]", len(folder.vocab)
    report = folder.check()
    assert faults(report)["id-out-of-range"].actual["text"] == "[PAD]"
    assert "special-token-unknown" in codes(report)


def test_loaded_objects(tmp_path):
    path = folders.chat(tmp_path).save()
    loaded = transformers.AutoTokenizer.from_pretrained(path)
    loaded("a b c", truncation=True, max_length=2)
    assert check(loaded, against=tokenizers.Tokenizer.from_file(str(path / "tokenizer.json"))).ok
    loaded.pad_token = loaded.eos_token
    assert set(faults(check(loaded))) == {"pad-is-eos"}
    assert check(transformers.ByT5Tokenizer()).ok


def test_a_folder_with_a_vocabulary_but_no_tokenizer_json(tmp_path):
    write(tmp_path / "config.json", '{"model_type": "bert"}')
    with pytest.raises(tokenproof.Error, match="no vocabulary"):
        tokenproof.check_tokenizer(tmp_path)
    write(tmp_path / "vocab.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nb\n##a\n")
    assert check(tmp_path).stats["vocabulary_size"] == 8


@pytest.mark.slow
def test_remote_code_runs_only_with_the_flag(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = folders.chat(tmp_path / "model")
    folder.config = {}
    folder.settings |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    code = (
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "from transformers import PreTrainedTokenizerFast\n"
        "class Own(PreTrainedTokenizerFast): pass\n"
    )
    write(folder.path / "own.py", code)
    assert "loader-not-compared" in codes(folder.check())
    assert not (tmp_path / "ran").exists()
    assert command("check", "tokenizer", folder.path, "--trust-remote-code").returncode == 0
    assert (tmp_path / "ran").exists()
