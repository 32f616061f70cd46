import pytest

import tokenproof
from tests import tiny_tokenizers
from tests.helpers import codes, jsonl, write


def prepare(texts, out, tokenizer, **options):
    source = write(out.with_name("in.jsonl"), jsonl(texts))
    return tokenproof.prepare_tokens(source, out, tokenizer, workers=1, **options)


def test_dropped_and_unknown_text_is_counted_across_tasks(tmp_path, out, chunk_bytes):
    chunk_bytes(200)
    texts = ["the end"] * 50 + ["a\x04b \u200b", "and 中 a"] * 30
    dropped, unknown = prepare(texts, out, tiny_tokenizers.wordpiece(tmp_path)).findings
    assert (dropped.code, dropped.severity, unknown.code) == (
        "text-dropped",
        "warning",
        "unknown-tokens",
    )
    assert "60 characters of the text, such as U+0004, U+200B" in dropped.message
    assert "30 unknown tokens, the first for '中'" in unknown.message


def test_case_and_spacing_are_not_counted(tmp_path, out):
    assert codes(prepare(["The  End\n\tand"], out, tiny_tokenizers.wordpiece(tmp_path))) == []


@pytest.mark.parametrize(("text", "expected"), [("a\x04", ["text-dropped"]), ("é\x05 😀", [])])
def test_the_bytes_that_smollm2_lacks(text, expected, out, hub):
    assert (
        codes(prepare([text], out, hub("HuggingFaceTB/SmolLM2-135M-Instruct"), eot=0)) == expected
    )
