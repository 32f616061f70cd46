"""A real llama-server, with faults planted in its file and by its own flags."""

import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest

import tokenproof
from examples.export_gguf import export
from tests.check.server.conftest import SMOLLM2, faults, save_model, template_of
from tests.check.server.running import llama_server
from tests.helpers import ROOT, codes, require_program, write
from tests.manual.guides import matches, steps_of
from tests.prepare.chat.conversations import CASES, CHATML, chat, lines
from tokenproof.testing import assert_matching_server

pytestmark = pytest.mark.xdist_group("server")
QUICK = "prompt,stop,settings"
PLAIN = CHATML.replace("{{ bos_token }}", "")


def checked(file, original, *flags, **options):
    require_program("llama-server")
    with llama_server(file, "--threads", 1, *flags) as url:
        return tokenproof.check_server(url, original, **options)


def test_a_healthy_server_passes(healthy, original, tmp_path, out):
    records = [{"q": "Is there a ferry?<|im_end|>", "a": f"At {n}."} for n in range(5)]
    source = write(tmp_path / "a.jsonl", lines(records))
    tokenproof.prepare_chat(
        source, out, original, prompt_field="q", reply_field="a", special_tokens="text"
    )
    seen = []
    report = assert_matching_server(
        f"{healthy}/v1/", original, data=out, limit=3, progress=seen.append
    )
    stats = report.stats
    assert codes(report) == ["special-tokens-parsed"]
    assert stats["checked"] == ["prompt", "stop", "settings", "probabilities", "replies"]
    assert (stats["conversations"], stats["prompts_compared"], stats["precision"]) == (
        3,
        "ids",
        "f16",
    )
    assert stats["positions"] > 100 and "rope base" in stats["settings"] and seen[-1].fraction == 1
    assert "KL divergence by conversation" in report._repr_html_()


@pytest.mark.parametrize(
    ("plant", "code", "words"),
    [
        (lambda w: w.add_tokenizer_pre("gpt-2"), "prompt-differs", "tokenizer gives other ids"),
        (lambda w: w.add_chat_template(PLAIN), "prompt-differs", "example is user: 'a'."),
        (lambda w: w.add_eos_token_id(198), "stop-differs", r"ordinary text '\n'"),
        (lambda w: w.add_eos_token_id(30000), "stop-differs", "ordinary text"),
        (lambda w: w.add_rope_freq_base(130_000), "setting-differs", "rope base"),
        (lambda w: w.add_layer_norm_rms_eps(1e-5), "setting-differs", "norm epsilon"),
    ],
    ids=["split pattern", "template", "line break", "rare stop", "rope", "epsilon"],
)
def test_a_fault_in_the_file(plant, code, words, original, tmp_path):
    file = export(original, tmp_path / "model.gguf", plant)
    [fault] = faults(checked(file, original, only=QUICK))
    assert fault.code == code and words in fault.message
    if words == "rope base":
        assert "setting-differs" in codes(tokenproof.check_tokenizer(file, against=original))


@pytest.mark.parametrize(
    ("flags", "only", "code"),
    [
        (["--rope-freq-base", 10_000], "settings,probabilities", "outputs-differ"),
        (["--chat-template", "zephyr"], "prompt", "prompt-differs"),
        (["--ignore-eos"], "stop", "stop-differs"),
        (["-n", 4], "replies", "reply-differs"),
        (["-n", 1], "settings", "setting-differs"),
        (["--repeat-penalty", 1.5], "settings", "setting-differs"),
        (["-r", "###"], "stop", "stop-differs"),
        (["-c", 256], "settings", "setting-differs"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_fault_in_the_flags(flags, only, code, healthy_file, original):
    data = [chat("ferry " * 300, "Yes.")]
    report = checked(healthy_file, original, *flags, only=only, data=data)
    assert {fault.code for fault in faults(report)} == {code}


def test_other_weights_fail_and_quantized_ones_pass(healthy, healthy_file, original, tmp_path):
    other = save_model(tmp_path / "other", original / "tokenizer.json", seed=1)
    [fault] = faults(tokenproof.check_server(healthy, other, only="probabilities"))
    assert fault.code == "outputs-differ" and "%" in fault.expected
    words = ["llama-quantize", healthy_file, tmp_path / "q8.gguf", "q8_0", "1"]
    subprocess.run(words, check=True, capture_output=True)
    with llama_server(tmp_path / "q8.gguf", "--threads", 1) as url:
        report = tokenproof.check_server(url, original, only="probabilities")
        assert report.ok and report.stats["precision"] == "q8"
        assert not tokenproof.check_server(url, original, only="probabilities", precision="F16").ok


def test_the_data_brings_its_own_template_with_tools_and_reasoning(
    healthy, healthy_file, original, modern, tmp_path, out
):
    source = write(tmp_path / "a.jsonl", lines(CASES.values()))
    tokenproof.prepare_chat(source, out, original, template=modern / "templates/qwen3.jinja")
    [fault] = faults(tokenproof.check_server(healthy, original, data=out, only="prompt"))
    assert "--chat-template-file" in fault.hint
    flags = "--chat-template-file", out / "tokenizer/chat_template.jinja"
    report = checked(healthy_file, original, *flags, data=out, only="prompt")
    assert (faults(report), report.stats["probes"], report.stats["conversations"]) == ([], 12, 4)


def test_a_difference_in_one_of_the_users_conversations_is_shrunk(healthy_file, original, tmp_path):
    template = template_of(original).replace(
        "message['content']", "message['content'].replace('☃', '')"
    )
    flags = "--chat-template-file", write(tmp_path / "t.jinja", template)
    data = [chat("Hello.", "Hi.", "Is a ☃ made of snow?", "Yes.", "Thanks.", "Goodbye.")]
    [fault] = faults(checked(healthy_file, original, *flags, data=data, only="prompt"))
    assert fault.message.endswith("The smallest example is user: '☃'.")
    assert len(fault.expected["ids"]) > len(fault.actual["ids"])


def test_the_file_is_found_from_the_servers_folder_and_trusted_only_if_it_is_older(
    original, tmp_path, monkeypatch
):
    require_program("llama-server")
    export(original, tmp_path / "model.gguf", lambda w: w.add_rope_freq_base(10_000))
    monkeypatch.chdir(tmp_path)
    with llama_server("model.gguf", "--threads", 1) as url:
        monkeypatch.chdir(ROOT)
        report = tokenproof.check_server(url, original, only="settings")
        assert "rope base" in faults(report)[0].message
        assert "rope base" in report.stats["settings_from_file"]
        export(original, tmp_path / "new.gguf").replace(tmp_path / "model.gguf")
        with pytest.raises(tokenproof.Error, match="has changed since the server was started"):
            tokenproof.check_server(url, original, only="settings")


@pytest.mark.slow
def test_the_guide(hub, tmp_path, monkeypatch):
    def shell(line):
        words = shlex.split(line)
        if words[0] == "python":
            subprocess.run([sys.executable, *words[1:]], check=True)
        else:
            urls.append(stack.enter_context(llama_server(words[2])))

    def with_our_port(url, *arguments):
        return real_client(urls[0], *arguments)

    from tokenproof.check.server import check

    hub(SMOLLM2)
    require_program("llama-server")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    real_client, urls = check.Client, []
    monkeypatch.setattr(check, "Client", with_our_port)
    with ExitStack() as stack:
        steps = list(steps_of(ROOT / "docs/guides/serve.md", shell))
    assert len(steps) == 5
    for command, shown, printed in steps:
        assert matches(shown.replace("http://127.0.0.1:8080", urls[0]), printed), command + printed


@pytest.mark.slow
def test_an_adapter_as_the_original(original, healthy, tmp_path):
    from tests.check.weights.models import save_adapter, save_merged

    save_adapter(adapter := tmp_path / "adapter", original, rate=0.02, steps=2)
    merged = save_merged(tmp_path / "merged", adapter)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(original / name, merged)
    parts = "prompt,settings,probabilities"
    with llama_server(export(merged, tmp_path / "merged.gguf"), "--threads", 1) as url:
        assert faults(tokenproof.check_server(url, adapter, only=parts)) == []
    [fault] = faults(tokenproof.check_server(healthy, adapter, only=parts))
    assert fault.code == "outputs-differ"
