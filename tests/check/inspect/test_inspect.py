import statistics

import pytest

import tokenproof
from tests.dataset.layouts.foreign import WRITERS, documents
from tests.helpers import codes, command, library_ids, prose, write

TEXTS = prose(21, 51)


@pytest.mark.parametrize("layout", WRITERS)
def test_our_folder_in_every_layout(out, bpe, layout):
    records = [{"text": text} for text in TEXTS]
    tokenproof.prepare_tokens(records, out, bpe, layout=layout, val_input=[{"text": "held"}])
    stats = tokenproof.inspect(out, document=7).stats
    lengths = [len(ids) + 1 for ids in library_ids(bpe, TEXTS)]
    assert (stats["layout"], stats["dtype"], stats["documents"]) == (layout, "uint16", 52)
    spread = stats["splits"]["train"]["lengths"]
    assert (spread["min"], spread["median"], spread["max"]) == (
        min(lengths),
        statistics.median(lengths),
        max(lengths),
    )
    assert sum(band["documents"] for band in spread["histogram"]) == 51
    assert stats["document"]["text"].replace("<|endoftext|>", "") == TEXTS[7]
    assert "held" in tokenproof.inspect(out, split="val").stats["document"]["text"]
    with pytest.raises(tokenproof.Error, match="no document 51"):
        tokenproof.inspect(out, document=51)


@pytest.mark.parametrize("layout", WRITERS)
def test_foreign_files_without_a_tokenizer_show_ids(tmp_path, layout):
    docs = documents(3)
    report = tokenproof.inspect(WRITERS[layout](tmp_path, docs), document=250)
    assert (codes(report), report.stats["documents"]) == (["not-decoded"], 400)
    assert sorted(report.stats["document"]["ids"]) == sorted(docs[250])


def test_the_command_keeps_text_inert_and_refuses_damage(out):
    tokenproof.prepare_tokens([{"text": "red \x1b[31m\nsecond line"}], out)
    result = command("inspect", out)
    assert result.returncode == 0
    assert "red \\x1b[31m\nsecond line" in result.stdout
    write(out / "train.bin", "cut")
    assert (command("inspect", out).returncode, command("verify", out).returncode) == (2, 1)


@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_the_sample_shows_its_tokens_and_ends_in_a_whole_character(out, bpe, has_tokenizer):
    text = "the a" + "😀" * 100
    tokenproof.prepare_tokens([{"text": text}], out, bpe if has_tokenizer else "bytes")
    shown = tokenproof.inspect(out).stats["document"]
    assert text.startswith(shown["text"]) and 196 < len(shown["ids"]) < 200
    pieces = [(piece["text"], len(piece["ids"])) for piece in shown["pieces"][:4]]
    assert pieces == [("the", 1), (" ", 1), ("a", 1), ("😀", 4)] * has_tokenizer
