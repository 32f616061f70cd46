"""Two tokenizers side by side: added tokens, and tokens per word."""

import pytest

import tokenproof
from tests import tiny_tokenizers
from tests.check.tokenizer import folders
from tests.helpers import command, jsonl, library_ids, prose, write


@pytest.mark.parametrize(
    ("special", "code"), [(True, "special-token-added"), (False, "token-added")]
)
def test_added_tokens_with_all_else_equal_are_one_finding(tmp_path, special, code):
    base, mine = folders.chat(tmp_path / "base").save(), folders.chat(tmp_path / "mine")
    for number, token in enumerate(["<|tool|>", "myocarditis"], len(mine.vocab)):
        entry = {"id": number, "content": token, "special": special or token == "<|tool|>"}
        mine.file["added_tokens"].append(mine.added(folders.PAD) | entry)

    def alarms():
        return folders.alarms(mine.check(against=base))

    [finding] = alarms()
    assert finding.code == code
    assert finding.message.endswith(
        "adds 2 tokens to the reference: '<|tool|>' (274), 'myocarditis' (275). "
        "All other text gets the same ids."
    )
    mine.file["normalizer"] = {"type": "NFKC"}
    assert not any("All other text" in finding.message for finding in alarms())


@pytest.mark.slow
def test_tokens_per_word_and_per_byte(tmp_path):
    texts = prose(0, 30)
    source = write(tmp_path / "in.jsonl", jsonl(texts))
    a = tiny_tokenizers.bpe(tmp_path / "a")
    b = tiny_tokenizers.wordpiece(
        tmp_path / "b", decoder={"type": "WordPiece", "prefix": "##", "cleanup": True}
    )
    # The library puts two tokens around each text of the second, which are not counted.
    counts = [sum(map(len, library_ids(a, texts))), sum(map(len, library_ids(b, texts))) - 60]
    words, size = len(" ".join(texts).split()), len("".join(texts).encode())

    models = tokenproof.check_tokenizer([a, b], text=source, workers=1).stats["models"]
    assert [model["density"]["tokens_per_word"] for model in models] == [n / words for n in counts]
    for arguments in ([a, b], [a, "--against", b]):
        shown = command("check", "tokenizer", *arguments, "--text", source).stdout
        rows = [line.split() for line in shown.splitlines()]
        for path, tokens in zip((a, b), counts, strict=True):
            assert [
                str(path),
                f"{tokens:,}",
                f"{tokens / words:.3f}",
                f"{tokens / size:.3f}",
            ] in rows


@pytest.mark.slow
def test_tekken_in_both_of_its_forms(modern):
    own = modern / "makers/tekken.json"
    assert tokenproof.check_tokenizer(own, against=modern / "tekken").ok
    assert not tokenproof.check_tokenizer(own, against=modern / "qwen").ok
