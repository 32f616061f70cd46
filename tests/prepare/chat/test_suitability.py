"""Chat data must suit its model."""

import json

import pytest

import tokenproof
from tests.helpers import codes, write
from tests.prepare.chat.conversations import CHATML, chat, lines, many, model_folder, refused, shown


@pytest.mark.parametrize(("embeddings", "expected"), [(258, ["id-out-of-range"]), (300, [])])
def test_ids_beyond_the_embeddings(embeddings, expected, tmp_path, out):
    model = model_folder(tmp_path / "model")
    write(model / "config.json", json.dumps({"vocab_size": embeddings}))
    source = write(tmp_path / "a.jsonl", lines(many(3)))
    assert codes(tokenproof.prepare_chat(source, out, model)) == expected
    assert codes(tokenproof.verify(out, tokenizer=model)) == expected


def test_a_marker_of_another_models_template(model, tmp_path, out):
    template = write(tmp_path / "other.jinja", CHATML.replace("im_start", "start_header"))
    [finding] = tokenproof.prepare_chat(many(3), out, model, template=template).findings
    assert (finding.code, finding.severity) == ("template-marker-split", "warning")
    assert "<|start_header|>" in finding.message


def test_a_token_that_only_the_settings_add(tmp_path, out):
    added = {"400": {"content": "<tool_call>", "special": False}}
    model = model_folder(tmp_path / "model", added_tokens_decoder=added)
    assert refused([chat("a", "<tool_call>")], out, model).code == "loader-differs"
    assert tokenproof.prepare_chat([chat("a", "b")], out, model).ok


def test_a_special_token_in_many_replies_needs_a_choice(model, out):
    records = [chat(f"a{n}", "b <|im_start|> c") for n in range(20)]
    assert "special_tokens='parse'" in refused(records, out, model).hint
    tokenproof.prepare_chat(records, out, model, special_tokens="text")
    assert len(shown(out)) == 20


def test_a_model_without_a_template(tmp_path, out):
    model = model_folder(tmp_path / "model")
    (model / "chat_template.jinja").unlink()
    finding = refused(many(3), out, model)
    assert (finding.code, str(model) in finding.where.file) == ("template-missing", True)
