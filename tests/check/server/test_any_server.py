"""Servers that tell little, or that misbehave. Most are a real llama-server behind a gateway."""

import json
import shutil
import socket
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote_plus
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import torch
from transformers import AutoModelForCausalLM

import tokenproof
from tests.check.server.conftest import faults, save_model
from tests.helpers import codes, write
from tests.hints.following import findings_of
from tests.jobs.scale.seaweed import free_ports
from tests.prepare.chat.conversations import chat, lines
from tokenproof.check.server import client
from tokenproof.check.server.precision import LIMITS, precision_named, precision_of_size
from tokenproof.tokenizer.gguf_settings import compare_settings

pytestmark = pytest.mark.xdist_group("server")
LINEAR = {"type": "linear", "factor": 4}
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
        return answer.read() if body.get("stream") else json.load(answer)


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
        return 200, without_ids(forwarded(url, path, {"max_tokens": 60} | change(body)))

    return answer


def refusal(url, original, **options):
    with pytest.raises(tokenproof.Error) as caught:
        tokenproof.check_server(url, original, **options)
    return caught.value.finding


def test_any_compatible_server_gets_the_weaker_checks(healthy, original, tmp_path):
    with serving(gateway(healthy)) as url:
        report = tokenproof.check_server(url, original)
        [fault] = faults(report)
        assert (fault.code, "settings" in fault.message) == ("not-checked", True)
        assert report.stats["prompts_compared"] == "counts"
        assert report.stats["checked"] == ["prompt", "stop", "probabilities", "replies"]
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
        ({"block_count": 2, "rope.scale_linear": 4}, {"rope_scaling": LINEAR}, []),
        (
            {"block_count": 2, "rope.scaling.factor": 4, "rope.scaling.type": "yarn"},
            {"rope_scaling": LINEAR},
            ["the kind of rope scaling"],
        ),
        ({"context_length": 512}, {"model_type": "roberta", "max_position_embeddings": 514}, []),
        ({"context_length": 512}, {"max_position_embeddings": 514}, ["context length"]),
        ({"block_count": 3}, {"text_config": {"num_hidden_layers": 2}}, ["layers"]),
        ({"block_count": 3}, {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}, []),
        ({"attention.head_count_kv": [0, 8]}, {"num_key_value_heads": 8}, []),
        ({"attention.layer_norm_rms_epsilon": 9.999999747378752e-06}, {"rms_norm_eps": 1e-5}, []),
    ],
)
def test_settings_as_other_models_have_them(header, config, wrong):
    header = {f"x.{key}": value for key, value in header.items()} | {"general.architecture": "x"}
    assert [each.name for each in compare_settings(header, config)[1]] == wrong


def test_a_part_that_reaches_few_conversations_is_not_ok(healthy, original):
    def without_counts(path, body, headers):
        status, answer = gateway(healthy)(path, body, headers)
        if "password" in json.dumps(body):
            del answer["usage"]
        return status, answer

    lost, sound = chat("My password?", "Gone."), chat("Hello.", "Hi.")
    with serving(without_counts) as url:
        few = tokenproof.check_server(url, original, only="prompt", data=[lost])
        most = tokenproof.check_server(url, original, only="prompt", data=[lost, sound, sound])
    assert [fault.code for fault in faults(few)] == ["not-checked"]
    assert most.ok and "not-checked" in codes(most)


def test_a_server_that_gives_only_five_logprobs_is_still_compared(healthy, original, tmp_path):
    def answer(path, body, headers):
        if body and body.get("top_logprobs", 0) > 5:
            return 422, {}
        return gateway(healthy)(path, body, headers)

    other = save_model(tmp_path / "other", original / "tokenizer.json", seed=1)
    with serving(answer) as url:
        assert tokenproof.check_server(url, original, only="probabilities").ok
        assert not tokenproof.check_server(url, other, only="probabilities").ok


def test_an_original_that_gives_nan_matches_nothing(healthy, original, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(original)
    model.model.norm.weight.data[0] = float("nan")
    model.save_pretrained(broken := shutil.copytree(original, tmp_path / "broken"))
    for only in ("probabilities", "replies"):
        assert refusal(healthy, broken, only=only).code == "original-failed"


def test_only_what_the_template_reads_is_sent(healthy, original):
    sent = []
    record = chat("Is it far?", "No.")
    record["messages"][0]["email"] = "ann@example.org"
    with serving(gateway(healthy, lambda body: sent.append(body) or body)) as url:
        assert tokenproof.check_server(url, original, only="prompt", data=[record]).ok
    assert "Is it far?" in str(sent) and "example.org" not in str(sent)


def test_the_longest_sequence_of_a_folder_is_replayed(healthy, original, tmp_path, out):
    records = [*(chat(f"Hello {n}.", "Hi.") for n in range(4)), chat("ferry " * 9_000, "Yes.")]
    tokenproof.prepare_chat(write(tmp_path / "a.jsonl", lines(records)), out, original)
    report = tokenproof.check_server(healthy, original, data=out, limit=2, only="prompt,settings")
    assert report.stats["conversations"] == 3
    assert "One of your conversations has 9," in faults(report)[0].message


@pytest.mark.parametrize("spell", [str, quote_plus, lambda key: key.replace("/", "\\u002F")])
def test_a_key_that_the_server_quotes_is_not_shown(spell, original, monkeypatch):
    monkeypatch.setenv("K", KEY)
    with serving(lambda *_: (400, f"bad key {spell(KEY)}".encode())) as url:
        assert "bad key ***" in refusal(url, original, api_key_env="K").message


def test_a_key_changes_no_verdict(healthy, original, monkeypatch):
    monkeypatch.setenv("K", "123456")  # A probe has these digits.
    assert tokenproof.check_server(healthy, original, only="prompt", api_key_env="K").ok


def test_another_machine_gets_https_unless_http_is_typed(original, monkeypatch):
    look_up, seen = socket.getaddrinfo, []
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest: look_up("127.0.0.1", *rest))
    with serving(lambda path, *_: seen.append(path) or (401, {})) as url:
        address = url.replace("http://127.0.0.1", "models.invalid")
        assert ("http://" in refusal(address, original).hint, seen) == (True, [])
        assert refusal(f"http://{address}", original).code == "server-denied"


def test_retry_after_is_obeyed(original, monkeypatch):
    pauses, answers = [], iter([(429, {}, ("Retry-After", "45")), (401, {})])
    monkeypatch.setattr(client.time, "sleep", pauses.append)
    with serving(lambda *_: next(answers)) as url:
        assert (refusal(url, original).code, pauses) == ("server-denied", [45])


def test_the_time_limit_covers_a_slow_drip(original, monkeypatch):
    def drip(listener):
        with listener.accept()[0] as connection, suppress(OSError):
            connection.sendall(b"HTTP/1.1 200 OK\r\n")
            while True:
                connection.sendall(b"a")
                time.sleep(0.02)

    monkeypatch.setattr(client, "PATIENCE_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=drip, args=[listener], daemon=True).start()
        assert refusal(f"127.0.0.1:{listener.getsockname()[1]}", original).code == "server-busy"


@pytest.mark.parametrize(
    ("size", "weights", "embeddings", "name"),
    [(6.596e9, 8.03e9, 525e6, "q6"), (4.92e9, 8.03e9, 525e6, "q4"), (144e6, 134.5e6, 28.3e6, "q8")],
)
def test_precision_from_the_size_of_a_file(size, weights, embeddings, name):
    assert precision_of_size(size, weights, embeddings) == name
