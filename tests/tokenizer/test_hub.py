"""The real hub client against a small hub on loopback."""

import json
import os
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests import tiny_tokenizers
from tests.helpers import STORIES, command, manifest

COMMIT = "0123456789abcdef" * 2 + "01234567"


@pytest.fixture
def hub_server(tmp_path):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def do_HEAD(self):
            server.requests.append(self.path)
            found = server.files.get(self.path.rpartition("/")[2], 404)
            found = found if self.path.startswith("/org/model/") else 401
            body = b"" if isinstance(found, int) else found
            self.send_response(found if isinstance(found, int) else 200)
            if found == 404:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", f'"{sha1(body).hexdigest()}"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.requests = []
    server.files = {
        "tokenizer.json": tiny_tokenizers.bpe(tmp_path, special=("<a>", "<b>")).read_bytes(),
        "config.json": b'{"eos_token_id": 270}',
    }
    endpoint = f"http://127.0.0.1:{server.server_port}"
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
    environment |= {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "home")}

    def prepare(name, output):
        arguments = ("prepare", "tokens", STORIES, "-o", output, "--tokenizer", name, "--json")
        return json.loads(command(*arguments, env=environment).stdout)

    def check(name):
        return json.loads(command("check", "tokenizer", name, "--json", env=environment).stdout)

    server.prepare, server.check = prepare, check
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_name_is_fetched_once_and_its_commit_recorded(hub_server, tmp_path):
    assert hub_server.prepare("org/model", tmp_path / "a")["stats"]["end_id"] == 270
    assert manifest(tmp_path / "a")["tokenizer"]["commit"] == COMMIT
    assert all("/resolve/" in path for path in hub_server.requests)
    hub_server.requests.clear()
    assert hub_server.prepare("org/model", tmp_path / "b")["stats"]["end_id"] == 270
    assert hub_server.requests == []
    assert hub_server.prepare("org/model@main", tmp_path / "c")["ok"]
    assert hub_server.requests != []


@pytest.mark.slow
def test_a_check_names_the_commit_and_fetches_no_weights(hub_server):
    hub_server.files["model.safetensors"] = b"weights"
    assert hub_server.check(f"org/model@{COMMIT}")["stats"]["commit"] == COMMIT
    assert not any("safetensors" in path for path in hub_server.requests)
    [finding] = hub_server.check("org/gated")["findings"]
    assert "hf auth login" in finding["hint"]


def test_an_unknown_name(hub_server, out):
    [finding] = hub_server.prepare("org/other", out)["findings"]
    assert finding["code"] == "tokenizer-missing"
    assert "org/other" in finding["message"]
    assert not out.exists()


def test_a_settings_file_that_cannot_be_fetched_is_not_taken_as_absent(hub_server, out):
    hub_server.files["tokenizer_config.json"] = 400
    assert hub_server.prepare("org/model", out)["findings"][0]["code"] == "hub-unreachable"


def test_a_check_names_the_files_that_it_could_not_fetch(hub_server):
    hub_server.files["config.json"] = 400
    found = {each["code"]: each for each in hub_server.check("org/model")["findings"]}
    assert "for config.json" in found["files-unreachable"]["message"]
    del hub_server.files["config.json"]
    found = {each["code"] for each in hub_server.check("org/model")["findings"]}
    assert "files-unreachable" not in found
