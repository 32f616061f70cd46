"""Notes on harmless habits and known differences, and files that a check cannot use."""

import pytest
import sentencepiece

import tokenproof
from tests import tiny_tokenizers
from tests.check.tokenizer import folders
from tests.check.tokenizer.folders import faults
from tests.helpers import codes, write


def notes(report):
    return {finding.code: finding for finding in report.findings if finding.severity == "note"}


def test_entries_that_no_merge_builds(tmp_path):
    report = tokenproof.check_tokenizer(tiny_tokenizers.bpe(tmp_path, filler=1))
    assert report.ok
    assert "<unused0>" in notes(report)["placeholder-tokens"].message
    assert "placeholder-tokens" not in codes(
        tokenproof.check_tokenizer(tiny_tokenizers.bpe(tmp_path))
    )


def test_tokens_that_cannot_be_decoded_one_by_one(tmp_path):
    report = tokenproof.check_tokenizer(tiny_tokenizers.bpe(tmp_path))
    found = notes(report)["needs-streaming-decoder"]
    assert found.where.field == "decoder"
    assert "\ufffd" in found.actual["text"] and "\ufffd" not in found.expected["text"]
    report = tokenproof.check_tokenizer(letters(tmp_path, ["<unk>", *"▁abc"]))
    assert "needs-streaming-decoder" not in codes(report)


def letters(path, tokens, **model):
    """One token for each character."""
    folder = folders.Folder(path, tiny_tokenizers.without_words(path))
    folder.file |= {
        "added_tokens": [],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "decoder": {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    }
    vocab = {token: number for number, token in enumerate(tokens)}
    folder.file["model"] |= {"vocab": vocab, "merges": [], **model}
    return folder.save() / "tokenizer.json"


@pytest.mark.parametrize("fuses", [True, False])
def test_known_differences_from_sentencepiece(fuses, tmp_path):
    """SentencePiece gives one id for a run of unknown characters."""
    with (reference := tmp_path / "own.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["a b c"]),
            model_writer=file,
            model_type="char",
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=False,
            user_defined_symbols=["\n"],
            minloglevel=2,
        )
    processor = sentencepiece.SentencePieceProcessor(str(reference))
    tokens = processor.id_to_piece(list(range(len(processor))))
    path = letters(tmp_path, tokens, fuse_unk=fuses)
    report = tokenproof.check_tokenizer(path, against=reference)
    assert not faults(report)
    assert ("unknown-text-differs" in notes(report)) != fuses
    assert "special-text-not-compared" in notes(report)
    assert "special-text-not-compared" not in codes(tokenproof.check_tokenizer(path, against=path))


def test_a_role_without_a_token(tmp_path):
    folder = folders.chat(tmp_path)
    assert "role-unset" not in codes(folder.check())
    del folder.settings["pad_token"], folder.config["pad_token_id"]
    assert "no pad token" in notes(folder.check())["role-unset"].message


def test_settings_that_transformers_cannot_load(tmp_path):
    pytest.importorskip("transformers", exc_type=ImportError)
    folder = folders.chat(tmp_path)
    folder.settings["padding_side"] = "middle"
    assert "middle" in faults(folder.check())["loader-failed"].message


def test_a_class_that_puts_other_tokens_around_a_text(tmp_path):
    pytest.importorskip("transformers", exc_type=ImportError)
    folder = folders.wordpiece(tmp_path)
    folder.settings["tokenizer_class"] = "BertTokenizer"
    assert "loader-wrapping-differs" not in codes(folder.check())
    folder.file["post_processor"] = None
    assert faults(folder.check())["loader-wrapping-differs"].where.field == "post_processor"


@pytest.mark.parametrize("text", ["[[waiver]", "[[waiver]]\ncode = 1"])
def test_waivers_that_cannot_be_used(text, bpe, tmp_path):
    with pytest.raises(tokenproof.Error) as caught:
        tokenproof.check_tokenizer(bpe, waivers=(path := write(tmp_path / "waivers.toml", text)))
    finding = caught.value.finding
    assert (finding.code, finding.where.file) == ("bad-waivers", str(path))
