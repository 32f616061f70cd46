"""Hints that need more than a command line to reach, each followed."""

import re

import pytest
import sentencepiece

import tokenproof
from tests.dataset.layouts import foreign
from tests.helpers import STORIES, codes, command, jsonl, prose, stored_texts, write
from tests.hints.following import findings_of
from tests.prepare.entropy.recorded_files import HUB
from tokenproof.compat.mlperf import scripts
from tokenproof.jobs import assembling_stage
from tokenproof.prepare.entropy import recipe as entropy


def test_the_help_that_a_usage_error_points_to():
    for words in ("prepare tokens", "verify a --ful", "check model"):
        [finding] = findings_of(words)[1]
        result = command(*re.fullmatch("See `tokenproof (.*)`.", finding["hint"])[1].split())
        assert (result.returncode, "usage:" in result.stdout) == (0, True)


@pytest.mark.parametrize("shards", [[None], ["0/2", "1/2"]])
def test_a_result_that_was_damaged_during_the_run(shards, tmp_path, out, chunk_bytes, monkeypatch):
    chunk_bytes(500)
    source, as_saved = (
        write(tmp_path / "in.jsonl", jsonl(texts := prose(1, 30))),
        assembling_stage.as_saved,
    )

    def damaging(folder, result):
        write(folder / result.key, "rot")
        return as_saved(folder, result)

    with monkeypatch.context() as patched:
        patched.setattr(assembling_stage, "as_saved", damaging)
        with pytest.raises(tokenproof.Error, match="Run the same command again"):
            for shard in shards:
                tokenproof.prepare_tokens(source, out, shard=shard, workers=1)
    tokenproof.prepare_tokens(source, out, shard=shards[-1], workers=1)
    assert stored_texts(out) == texts


def test_an_input_that_no_longer_reads(tmp_path, out, monkeypatch):
    source = write(tmp_path / "in.jsonl", jsonl(["a", "b"]))
    tokenproof.prepare_tokens(source, out)
    write(source, jsonl(["a"]) + b"bad\n")
    monkeypatch.setattr(
        "tokenproof.prepare.verification.Verification.changed_inputs", lambda *_, **__: []
    )
    with pytest.raises(tokenproof.Error, match="without `executor` and `shard` to see the line"):
        tokenproof.verify(out, shard="0/1", workers=1)
    with pytest.raises(tokenproof.Error, match="line 2"):
        tokenproof.verify(out, workers=1)


def test_a_model_that_overflows_in_bfloat16(out, monkeypatch):
    score = entropy.score

    def overflowing(model, *arguments):
        is_coarse = next(model.parameters()).dtype != entropy.torch.float32
        return score(model, *arguments) * (float("nan") if is_coarse else 1)

    monkeypatch.setattr(entropy, "score", overflowing)
    options = {"inputs": [{"text": "a"}], "output": out, "model": HUB, "device": "cpu"}
    with pytest.raises(tokenproof.Error, match="or pass precision='fp32'"):
        tokenproof.prepare_entropy(precision="bf16", **options)
    assert tokenproof.prepare_entropy(precision="fp32", **options).ok


def test_a_tokenizer_that_declares_no_stages(tmp_path):
    with (path := tmp_path / "own.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            input=STORIES, model_writer=file, vocab_size=100, minloglevel=2
        )
    hints = [finding.hint for finding in tokenproof.check_tokenizer(path).findings]
    assert "Compare it with a reference, using `against`." in hints
    assert tokenproof.check_tokenizer(path, against=path).ok


def test_the_loaders_hints(tmp_path):
    path = foreign.bare(tmp_path, [[*each, 0] for each in foreign.documents(1, size=269, end=None)])
    with pytest.raises(tokenproof.Error, match="Pass `eot` with its id"):
        tokenproof.load(path, 64, 2, boundaries=True)
    loader = tokenproof.load(path, 64, 2, boundaries=True, eot=0)
    with pytest.raises(TypeError, match="pass epochs= to load"):
        len(loader)
    assert len(tokenproof.load(path, 64, 2, epochs=1)) > 0


def test_the_hints_of_mlperfs_scripts(tmp_path):
    vocab = write(tmp_path / "vocab.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\n")
    made, lengths = str(tmp_path / "made"), {"max_seq_length": 16, "max_predictions_per_seq": 2}
    with pytest.raises(tokenproof.Error, match="Check --input_file"):
        scripts.create_pretraining_data("nothing", made, vocab)
    scripts.create_pretraining_data(str(STORIES), made, vocab, dupe_factor=1, **lengths)
    with pytest.raises(tokenproof.Error, match="Pass the --max_seq_length and --max_predictions"):
        scripts.pick_eval_samples(made, f"{made}.eval", 2)
    assert codes(scripts.pick_eval_samples(made, f"{made}.eval", 2, **lengths)) == []


def test_an_output_that_can_only_be_read(out, monkeypatch):
    monkeypatch.setattr("tokenproof.base.storage.remote.RemotePath._ask", not_found)
    with pytest.raises(tokenproof.Error, match="Give `output` a folder or an s3:// URL"):
        tokenproof.prepare_tokens(STORIES, "http://127.0.0.1:9/out")
    assert tokenproof.prepare_tokens(STORIES, out).ok


def not_found(*_):
    raise FileNotFoundError
