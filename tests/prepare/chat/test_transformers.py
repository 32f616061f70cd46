"""Real tokenizers and templates, with transformers as the judge."""

import pytest
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import tokenproof
from tests.helpers import codes, prose, slow_except
from tests.prepare.chat import survey
from tests.prepare.chat.conversations import CASES, chat, spans, stored

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [text.strip() for text in prose(1, 60)]
PLAIN = [chat(*TEXTS[start : start + 2 + start % 6 // 2 * 2]) for start in range(0, 50, 2)]
SYSTEM = {"messages": [{"role": "system", "content": "Be brief."}, *CASES["several"]["messages"]]}


@pytest.mark.parametrize(
    ("name", "more"),
    slow_except(
        [
            (SMOLLM2, [SYSTEM]),
            ("llama3", [SYSTEM, CASES["tools"]]),
            ("qwen", [SYSTEM, CASES["tools"], CASES["reasoning"]]),
            ("mistral", [SYSTEM]),
            ("tekken", []),
        ],
        SMOLLM2,
        "mistral",
    ),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_contexts_are_what_transformers_sends(name, more, real, modern, out):
    real(name)
    name = name if name == SMOLLM2 else modern / name
    # For SmolLM2, AutoTokenizer leaves out the file's stage that splits digits.
    tokenizer, records = PreTrainedTokenizerFast.from_pretrained(name), [*PLAIN, *more]
    expected = ["loader-differs"] if name == SMOLLM2 else []
    if name == modern / "mistral":  # This model has no token for [INST].
        expected = ["template-marker-split"]
    assert codes(tokenproof.prepare_chat(records, out, name)) == expected
    sequences = stored(out)
    for record in records:
        replies, own = sum(m["role"] == "assistant" for m in record["messages"]), []
        while sum(len(list(spans(mask))) for _, mask in own) < replies:
            own.append(sequences.pop(0))
        survey.assert_obeys_rule(tokenizer, [tokenizer.eos_token_id], record, own)
    assert sequences == []


def test_a_marker_as_text_gets_the_ids_of_any_other_text(modern, out):
    """Mistral marks the start of a text with a space, which must not appear after the real BOS."""
    tokenizer = AutoTokenizer.from_pretrained(modern / "mistral")
    tokenizer.chat_template = tokenizer.chat_template.replace("' [INST] '", "'[INST] '")
    tokenproof.prepare_chat([chat("What is </s>?", "</s> ends a turn.")], out, tokenizer)
    text = "\n[INST] What is </s>? [/INST] </s> ends a turn."
    _, _, *after_line_break = tokenizer.encode(
        text, add_special_tokens=False, split_special_tokens=True
    )
    assert stored(out)[0][0] == [1, *after_line_break, 2]


def test_a_loaded_tokenizer_brings_its_template_and_is_kept_for_verify(model, tmp_path, out):
    source = tmp_path / "in.json"
    source.write_text('{"prompt": "a", "completion": "b"}')
    tokenproof.prepare_chat(source, out, AutoTokenizer.from_pretrained(model))
    tokenproof.prepare_chat(source, tmp_path / "by-name", model)
    assert stored(out) == stored(tmp_path / "by-name")
    assert codes(tokenproof.verify(out, full=True)) == []


DROPPED = "content-dropped"
KNOWN = {
    "glm4moe": ["exact"] * 4,
    "gptoss": ["exact"] * 4,
    "llava_next": ["exact", "exact", DROPPED, DROPPED],
    "nemotron_3_nano": ["with an option"] * 3 + ["exact"],
    "deepseek_r1_distill": ["prompt-differs"] * 4,
}


@pytest.mark.parametrize("name", KNOWN)
@pytest.mark.slow
def test_templates_of_each_kind(name, modern, tmp_path):
    results = survey.survey(modern / "templates" / f"{name}.jinja", tmp_path)
    assert [result for result, _ in results.values()] == KNOWN[name]


@pytest.mark.slow
@pytest.mark.parametrize("half", [0, 1])
def test_every_template_obeys_the_rule_or_is_refused(half, modern, tmp_path):
    for template in survey.originals(modern / "templates")[half::2]:
        for result, twin in survey.survey(template, tmp_path / template.stem).values():
            assert result in {
                "exact",
                "with an option",
                DROPPED,
                "prompt-differs",
                "template-refused",
            }
            # That template writes a role marker after its own prompt, which the model must learn.
            assert "train" not in (twin or "") or template.stem == "diffusion_gemma"
