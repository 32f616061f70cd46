import random

import pytest

import tokenproof
from tests.helpers import STORIES, jsonl, library_ids, prose, slow_except, stored_ids, write
from tokenproof.tokenizer.probes import probe_texts

# Each tokenizer's ids for "Hello world" as stored, and how many of them are our delimiter.
KNOWN = {
    "openai-community/gpt2": ([15496, 995, 50256], 1),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ([19556, 905, 0], 1),
    "FacebookAI/roberta-base": ([0, 31414, 232, 2], 0),
    "google-bert/bert-base-uncased": ([101, 7592, 2088, 102], 0),
    "sentence-transformers/all-MiniLM-L6-v2": ([101, 7592, 2088, 102], 0),
    "google-t5/t5-small": ([8774, 296, 1], 0),
    "FacebookAI/xlm-roberta-base": ([0, 35378, 8999, 2], 0),
}


def random_strings(count):
    draw = random.Random(0)
    alphabet = [*" \n\t'sd12٣½a.é\u0301中", "<|endoftext|>", "</s>"]
    return ["".join(draw.choices(alphabet, k=draw.randrange(12))) for _ in range(count)]


@pytest.mark.parametrize("name", slow_except(KNOWN, "openai-community/gpt2", "google-t5/t5-small"))
def test_every_id_equals_the_librarys(tmp_path, out, hub, chunk_bytes, name):
    """The long file is cut into fragments, and must still come out as if it were whole."""
    chunk_bytes(20_000)
    known, delimiters = KNOWN[name]
    texts = ["Hello world", *probe_texts(), *random_strings(2000)]
    long = "\n".join([STORIES.read_text(), *prose(8, 500), *["東京の雨。"] * 4000])
    inputs = [write(tmp_path / "a.jsonl", jsonl(texts)), write(tmp_path / "b.txt", long)]
    expected = library_ids(hub(name), [*texts, long])

    report = tokenproof.prepare_tokens(inputs, out, name, workers=1, special_tokens="text")

    warnings = {finding.code for finding in report.findings if finding.severity != "note"}
    assert warnings <= {"text-dropped", "unknown-tokens"}
    assert report.stats["pieces"] > 8
    assert stored_ids(out)[0] == known
    assert stored_ids(out) == [ids + known[len(known) - delimiters :] for ids in expected]
    assert tokenproof.verify(out, full=True, workers=1).findings == []
