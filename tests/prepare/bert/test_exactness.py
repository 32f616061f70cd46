"""Both paths against what the reference wrote, and against each other on text it never saw."""

import json
import random
import sys
import unicodedata
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.prepare.bert.cases import CASES, RECORDED, digest, text_of
from tokenproof.prepare.bert import reference_tokenizer
from tokenproof.prepare.bert.features import row_shape
from tokenproof.prepare.bert.reference import PlainRun
from tokenproof.prepare.bert.reference_tokenizer import PlainTokenizer
from tokenproof.prepare.bert.samples import Run
from tokenproof.prepare.bert.settings import BertSettings
from tokenproof.prepare.bert.tokenizer import tokenize
from tokenproof.prepare.bert.vocabulary import find_vocabulary

AWKWARD = [
    *"abAΣσ.'#[ \n\t\0\x1c\x85\xa0\u2028\ufeff\ufffdİǅ≠中豈한",
    *"\u0301\u0323\u034f\u0345\u302e\U0001d165\U0001d16d\u1734\u166d",
    "[unused1]",
    "[unused2]",
    "\n\n",
    "a" * 100,
]


def vocabulary_of(characters):
    entries = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        "[unused1]",
        "",
        "##",
        "ab",
        "##ab",
        "aba",
    ]
    entries += [f"{marker}{c}" for c in characters if c != "\n" for marker in ("", "##")]
    return {entry: number for number, entry in enumerate(dict.fromkeys(entries))}


SMALL = vocabulary_of("abAΣσς.'#=i中豈ǆ\u1112\u1161\u11ab\u302e\U0001d165\U0001d16d\u0301")


def fast_rows(text, ids, settings):
    return np.concatenate(list(Run(text, ids, settings).rows().batches))


def plain_rows(text, ids, settings):
    run = PlainRun(text.decode(), ids, settings)
    return np.concatenate(list(run.rows(run.finished(list(run.samples()))).batches))


def fast_documents(text, ids, settings):
    tokens, sentences, documents = tokenize(text.encode(), ids, settings)
    lines = [tokens[start:stop].tolist() for start, stop in pairwise(sentences)]
    return [lines[start:stop] for start, stop in pairwise(documents)]


@pytest.mark.parametrize("make", [fast_rows, plain_rows])
@pytest.mark.parametrize("name", CASES)
def test_recorded_cases(vocab_of, name, make):
    case = CASES[name]
    settings = BertSettings(
        **case["flags"], eval_pick=case.get("pick_flags", {}).get("num_examples_to_pick")
    )
    rows = make(
        text_of(case).replace(b"\r", b""), find_vocabulary(vocab_of(case["vocab"])).ids, settings
    )
    rows = np.concatenate([rows[n :: case["output_count"]] for n in range(case["output_count"])])
    fields = row_shape(settings).fields(rows)
    assert len(rows) == case["records"]
    assert (
        digest({name: field[n] for name, field in fields.items()} for n in range(len(rows)))
        == case["digest"]
    )


def test_recorded_ids_of_each_hostile_line(vocab_of):
    lines = (RECORDED / "inputs/hostile.txt").read_bytes().decode().replace("\r", "").split("\n")
    for name, recorded in json.loads((RECORDED / "hostile_token_ids.json").read_text()).items():
        ids, settings = (
            find_vocabulary(vocab_of(name)).ids,
            BertSettings(do_lower_case="uncased" in name),
        )
        plain = PlainTokenizer(ids, settings)
        assert [plain.line_ids(line) for line in lines[: len(recorded)]] == [
            r or [] for r in recorded
        ]


@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.slow
def test_every_character_in_both_tokenizers(lower):
    every = [chr(code) for code in range(0x30000) if not 0xD800 <= code < 0xE000]
    every += map(chr, [*range(0xE0000, 0xE0200), sys.maxunicode])
    text = "".join(
        f"a{c}Σ aΣ{c}b\n" for c in every if unicodedata.category(c) != "Lo" or ord(c) % 5 == 0
    )
    ids, settings = vocabulary_of(every), BertSettings(do_lower_case=lower)
    assert fast_documents(text, ids, settings) == PlainTokenizer(ids, settings).documents(text)


def test_lowering_and_decomposing_agree_with_python_where_unicode_has_not_changed():
    draw, alphabet = random.Random(0), "aAΣ'.ǅİéệǖ한글≠\u0301\u0323\u0345\u05b0\u0f73\U0001d15f"
    for _ in range(5000):
        word = "".join(draw.choices(alphabet, k=6))
        ours = reference_tokenizer._decomposed(reference_tokenizer._lowered(word))
        assert ours == unicodedata.normalize("NFD", word.lower())


def test_characters_that_changed_after_unicode_11_keep_their_old_class():
    ids = vocabulary_of("ab\u166d")
    assert fast_documents("a\u166db a\u1734b\n", ids, BertSettings()) == [
        [[ids["a"], ids["\u166d"], ids["b"], ids["ab"]]]
    ]


@given(
    st.lists(st.sampled_from(AWKWARD), max_size=150).map("".join),
    st.builds(
        BertSettings,
        max_seq_length=st.integers(5, 70),
        max_predictions_per_seq=st.integers(1, 80),
        random_seed=st.integers(-(2**70), 2**70),
        dupe_factor=st.integers(1, 4),
        masked_lm_prob=st.sampled_from([0, 0.15, 0.5, 1]),
        short_seq_prob=st.sampled_from([0, 0.1, 1]),
        do_lower_case=st.booleans(),
        do_whole_word_mask=st.booleans(),
        preserve_unused_tokens=st.booleans(),
        eval_pick=st.none() | st.integers(1, 30),
    ),
)
def test_the_fast_path_equals_the_plain_one_on_any_text_and_settings(text, settings):
    text = f"{text}a{text[::-1]}\n"
    assert fast_documents(text, SMALL, settings) == PlainTokenizer(SMALL, settings).documents(text)
    assert np.array_equal(
        fast_rows(text.encode(), SMALL, settings), plain_rows(text.encode(), SMALL, settings)
    )
