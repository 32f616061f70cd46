"""Servers that tell little, or that misbehave. Most are a real llama-server behind a gateway."""

import json
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import torch
from transformers import AutoModelForCausalLM

import tokenproof
from tests.check.server.conftest import faults, save_model
from tests.helpers import codes, write
from tests.hints.following import findings_of
from tests.jobs.scale.seaweed import free_ports
from tests.prepare.chat.conversations import chat
from tokenproof.check.server import client
from tokenproof.check.server.precision import LIMITS, precision_named
from tokenproof.tokenizer.gguf_settings import compare_settings

pytestmark = pytest.mark.xdist_group("server")
KEY = "sk-test/0123456789"


@contextmanager
def serving(answer):
    """`answer` takes the path, the body and the headers. It gives a status, a body and headers."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
            status, content, *more = answer(self.path, body, self.headers)
            self.send_response(status)
            for header in more:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(
                content if isinstance(content, bytes) else json.dumps(content).encode()
            )

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def forwarded(url, path, body):
    request = Request(url + path, body and json.dumps(body).encode())
    with build_opener(ProxyHandler({})).open(request) as answer:
        return json.load(answer)


def without_ids(value):
    if isinstance(value, dict):
        return {key: without_ids(each) for key, each in value.items() if key != "id"}
    return list(map(without_ids, value)) if isinstance(value, list) else value


def gateway(url, change=lambda body: body, names=("tiny",)):
    """Only OpenAI's own fields come through."""

    def answer(path, body, _headers):
        if path == "/v1/models":
            return 200, {"data": [{"id": name, "owned_by": "anyone"} for name in names]}
        if path != "/v1/chat/completions":
            return 404, {}
        return 200, without_ids(forwarded(url, path, change(body)))

    return answer


def refusal(url, original, **options):
    with pytest.raises(tokenproof.Error) as caught:
        tokenproof.check_server(url, original, **options)
    return caught.value.finding


def test_any_compatible_server_gets_the_weaker_checks(healthy, original, tmp_path):
    with serving(gateway(healthy)) as url:
        report = tokenproof.check_server(url, original)
        assert faults(report) == [] and report.stats["prompts_compared"] == "counts"
        assert report.stats["checked"] == ["prompt", "stop", "probabilities"]
        assert refusal(url, original, only="settings").code == "not-checked"
        other = save_model(tmp_path / "other", original / "tokenizer.json", seed=1)
        assert codes(tokenproof.check_server(url, other, only="probabilities")) == [
            "outputs-differ"
        ]


def with_messages(change):
    return lambda body: body | {"messages": change(body["messages"])}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (with_messages(lambda own: [{"role": "system", "content": "Hi."}, *own]), "template"),
        (with_messages(lambda own: own if len(own) < 20 else own[-3:]), "cuts the history"),
    ],
)
def test_a_count_is_enough_to_find_these(change, words, healthy, original):
    with serving(gateway(healthy, change)) as url:
        [fault] = faults(tokenproof.check_server(url, original, only="prompt"))
    assert words in fault.message and "only a count" in fault.message


def test_a_server_that_ignores_a_bias_is_not_said_to_stop(healthy, original):
    with serving(gateway(healthy, lambda body: body | {"logit_bias": {}})) as url:
        assert refusal(url, original, only="stop").code == "not-checked"


def test_vllms_answer_with_the_probabilities_of_a_prompt(original, tmp_path):
    """Its engine needs a GPU, so this answers in the form of its `CompletionResponseChoice`."""

    def answer(path, body, _headers):
        if path == "/v1/models":
            return 200, {"data": [{"id": "tiny", "owned_by": "vllm", "max_model_len": 2048}]}
        with torch.no_grad():
            rows = model(torch.tensor([body["prompt"]])).logits[0, -30:-1].log_softmax(-1)
        scored = [{}] * (len(body["prompt"]) - len(rows))
        for row, actual in zip(rows, body["prompt"][-len(rows) :], strict=True):
            ids = [actual, *row.topk(body["prompt_logprobs"]).indices.tolist()]
            ranks = [int((row >= row[n]).sum()) for n in ids]
            pairs = zip(ids, ranks, strict=True)
            scored.append({n: {"logprob": float(row[n]), "rank": rank} for n, rank in pairs})
        return 200, {"choices": [{"prompt_logprobs": [None, *scored[1:]]}]}

    model = AutoModelForCausalLM.from_pretrained(original)
    with serving(answer) as url:
        report = tokenproof.check_server(url, original, only="probabilities", tolerance=1e-6)
    assert report.ok and report.stats["positions"] > 100


MODELS = 200, {"data": [{"id": "tiny", "owned_by": "llamacpp"}]}


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        ((200, b"<html>Welcome</html>"), "server-unreadable"),
        ((200, {"prompt": "a", "tokens": [-1]}), "server-unreadable"),
        ((200, b"[" * 100_000), "server-unreadable"),
        ((503, {"error": "loading"}), "server-busy"),
        ((500, {"error": "\x1b[2J out of memory"}), "not-checked"),
        ((401, {}), "server-denied"),
    ],
    ids=["page", "no id", "deep", "busy", "failing", "denied"],
)
@pytest.mark.parametrize("from_the_start", [True, False])
def test_a_server_that_fails_is_an_error(answer, code, from_the_start, original, monkeypatch):
    monkeypatch.setattr(client, "BUSY_SECONDS", 0.1)
    with serving(
        lambda path, *_: MODELS if path == "/v1/models" and not from_the_start else answer
    ) as url:
        finding = refusal(url, original, only="prompt")
    assert finding.code == ("server-unreadable" if from_the_start and answer[0] == 500 else code)
    assert "\x1b" not in finding.message


def test_a_server_that_is_down_or_slow(original, monkeypatch):
    assert refusal(f"127.0.0.1:{free_ports(1)[0]}", original).code == "server-unreachable"
    monkeypatch.setattr(client, "PATIENCE_SECONDS", 0.1)
    with serving(lambda *_: time.sleep(0.3) or MODELS) as url:
        assert refusal(url, original).code == "server-busy"


def test_requests_go_nowhere_else(original, monkeypatch):
    reached = []
    with serving(lambda path, *_: reached.append(path) or MODELS) as other:
        monkeypatch.setenv("http_proxy", other)
        monkeypatch.delenv("no_proxy", raising=False)
        with serving(lambda *_: (307, {}, ("Location", f"{other}/v1/models"))) as url:
            assert "redirect" in refusal(url, original).message
    assert reached == []


def test_the_key_comes_from_the_named_variable_and_reaches_no_report(
    healthy, original, monkeypatch
):
    def guarded(path, body, headers):
        if headers["Authorization"] != f"Bearer {KEY}":
            return 401, {}
        if body and len(body["messages"]) > 20:
            return 400, {"error": f"Too long for the plan of {KEY}."}
        return gateway(healthy, names=("tiny", "other"))(path, body, headers)

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with serving(guarded) as url:
        command = f"check server {url} --against {original} --only prompt"
        assert "--api-key-env" in findings_of(command)[1][0]["hint"]
        command += " --api-key-env OPENAI_API_KEY"
        assert "--model" in findings_of(command)[1][0]["hint"]
        status, findings = findings_of(f"{command} --model tiny")
        assert status == 1 and "plan of ***" in findings[0]["actual"] and KEY not in str(findings)
        assert KEY not in str(refusal(url, original, api_key_env=KEY))
        assert "secret" not in str(refusal(url.replace("//", "//me:secret@"), original))


def test_without_torch_the_other_checks_run(healthy, original, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    command = f"check server {healthy} --against {original}"
    [finding] = findings_of(command)[1]
    assert "pip install" in finding["hint"] and "--only prompt,stop,settings" in finding["hint"]
    assert findings_of(f"{command} --only prompt,stop,settings")[0] == 0


def test_data_that_needs_flags_is_prepared_first(healthy, original, tmp_path, out):
    source = write(tmp_path / "a.jsonl", json.dumps(chat("a", "b") | {"label": False}))
    finding = refusal(healthy, original, data=source, only="prompt")
    assert (finding.code, finding.location) == ("bad-example", "a.jsonl, record 0")
    tokenproof.prepare_chat(source, out, original, ignore_field="label")
    assert tokenproof.check_server(healthy, original, data=out, only="prompt").stats[
        "conversations"
    ]
    source.unlink()
    assert "inputs-missing" in codes(
        tokenproof.check_server(healthy, original, data=out, only="stop")
    )


def test_names_of_precisions():
    names = ["Q4_K_M", "Q4_0", "iq3_xs", "float16", "Q8_0"]
    assert list(map(precision_named, names)) == ["q4_k", "q4", "q3", "f16", "q8"]
    assert list(LIMITS.values()) == sorted(LIMITS.values())
    with pytest.raises(tokenproof.Error, match="must be like"):
        precision_named("good")


@pytest.mark.parametrize(
    ("header", "config", "wrong"),
    [
        ({}, {"rope_theta": 1e5}, []),
        ({"block_count": 2}, {"rope_parameters": {"rope_theta": 1e5}}, ["rope base"]),
        ({"block_count": 2}, {"rope_scaling": {"type": "yarn", "factor": 4}}, ["rope scaling"]),
        ({"block_count": 2}, {"rope_scaling": {"rope_type": "llama3", "factor": 8}}, []),
        ({"block_count": 3}, {"text_config": {"num_hidden_layers": 2}}, ["layers"]),
        ({"block_count": 3}, {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}, []),
        ({"attention.head_count_kv": [0, 8]}, {"num_key_value_heads": 8}, []),
        ({"attention.layer_norm_rms_epsilon": 9.999999747378752e-06}, {"rms_norm_eps": 1e-5}, []),
    ],
)
def test_settings_as_other_models_have_them(header, config, wrong):
    header = {f"x.{key}": value for key, value in header.items()} | {"general.architecture": "x"}
    assert [each.name for each in compare_settings(header, config)[1]] == wrong
