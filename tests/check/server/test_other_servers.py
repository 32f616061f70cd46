"""Real Ollama and vLLM: their known faults are found, and each hint leads to a pass."""

import json
import re
import shutil

import pytest

import tokenproof
from examples.export_gguf import export
from tests.check.server.conftest import faults
from tests.check.server.running import ollama, vllm_renderer
from tests.helpers import codes, require_program, write
from tests.prepare.chat.conversations import CASES, chat, lines
from tokenproof.check.server.cases import rule_and_cases
from tokenproof.check.server.client import Client
from tokenproof.check.server.servers.opening import find_model, open_server
from tokenproof.tokenizer.opening import find_tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("server")]
QUICK = "prompt,stop,settings"


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    require_program("ollama")
    with ollama(tmp_path_factory.mktemp("ollama")) as started:
        yield started


@pytest.fixture
def check(running, original):
    def created_and_checked(modelfile, **options):
        url, create = running
        create("tested", f"{modelfile}\nPARAMETER num_thread 1")
        return tokenproof.check_server(url, original, model="tested", **options)

    return created_and_checked


def test_ollama_loses_the_default_system_message_until_it_gets_the_hints_template(
    check, healthy_file, original, tmp_path
):
    [fault] = faults(check(f"FROM {healthy_file}", only=QUICK))
    assert "template renders other text" in fault.message and "SmolLM" in fault.hint
    template = re.search(r'TEMPLATE """.*"""', fault.hint)[0]
    pirate = check(f'FROM {healthy_file}\n{template}\nSYSTEM "A pirate."', only="prompt")
    assert "SYSTEM line" in faults(pirate)[0].hint
    cut = check(f"FROM {healthy_file}\n{template}\nPARAMETER num_predict 4", only="replies")
    assert "num_predict" in faults(cut)[0].hint
    report = check(f"FROM {healthy_file}\n{template}")
    assert faults(report) == [] and len(report.stats["checked"]) == 5
    assert report.stats["prompts_compared"] == "text and counts"

    data = [chat(*(f"Message {n}. " + "ferry " * 40 for n in range(20)))]
    short = check(f"FROM {healthy_file}\n{template}\nPARAMETER num_ctx 640", data=data, only=QUICK)
    assert ["cuts the history" in fault.message for fault in faults(short)] == [True, False]
    assert "num_ctx" in faults(short)[0].hint

    stopping = check(f'FROM {healthy_file}\n{template}\nPARAMETER stop "User:"', only="stop")
    assert [fault.code for fault in faults(stopping)] == ["stop-differs"]
    assert faults(stopping)[0].hint.endswith('\nPARAMETER stop "User:"')
    with_bos = export(original, tmp_path / "bos.gguf", lambda w: w.add_add_bos_token(True))
    assert "tokenizer" in faults(check(f"FROM {with_bos}\n{template}", only="prompt"))[0].message


def test_ollama_loses_more_from_a_folder(check, original, tmp_path):
    from transformers import AutoTokenizer

    folder = shutil.copytree(original, tmp_path / "saved")
    AutoTokenizer.from_pretrained(original).save_pretrained(folder)
    messages = " ".join(fault.message for fault in faults(check(f"FROM {folder}", only=QUICK)))
    assert all(words in messages for words in ("template renders", "tokenizer gives", "rope base"))


def test_vllm_loses_the_rule_for_digits_until_it_gets_the_folders_files(
    original, modern, tmp_path, out
):
    require_program("vllm")
    source = write(tmp_path / "a.jsonl", lines(CASES.values()))
    tokenproof.prepare_chat(source, out, original, template=modern / "templates/qwen3.jinja")
    template = "--chat-template", out / "tokenizer/chat_template.jinja"
    with vllm_renderer(original, *template) as url:
        report = tokenproof.check_server(url, original, data=out)
        fault, *_ = faults(report)
        assert "tokenizer gives other ids" in fault.message and "tokenizer_class" in fault.hint
        assert codes(report).count("not-checked") == 2  # The renderer generates nothing.

        # It does tell whether it understands the request for probabilities.
        rule, replayed = rule_and_cases(find_tokenizer(original), None, 1, [])
        case = replayed.probes[0]
        ask = Client(url, None)
        request = open_server(ask, find_model(ask, None), rule).scoring_request(case, 99)
        [rendered] = ask("/v1/completions/render", list, request)
        assert rendered["token_ids"] == case.ids
        assert '"prompt_logprobs": 20' in json.dumps(rendered)

    mended = shutil.copytree(original, tmp_path / "mended")
    shutil.copytree(out / "tokenizer", mended, dirs_exist_ok=True)
    with vllm_renderer(mended) as url:
        assert faults(tokenproof.check_server(url, original, data=out, only="prompt")) == []
