"""https:// and hf:// against a server on loopback. The hub's routes are those of its client."""

import json
import os
import re
import ssl
import subprocess
import threading
import time
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

import tokenproof
from tests.helpers import codes, command, manifest, refusal
from tests.jobs.scale.conftest import outputs
from tokenproof.base.storage import store

pytestmark = pytest.mark.parametrize("job", ["tokens"], indirect=True)
# Files are served only by this commit, so a job that follows a branch gets nothing.
REPOSITORY, COMMIT = "datasets/org/corpus", "c" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        path, server = unquote(url.path), self.server
        if (
            server.password
            and "signature=s3cret" not in url.query
            and not self.headers["Authorization"]
        ):
            self.answer(403)
        elif path.startswith(f"/api/{REPOSITORY}/tree/{COMMIT}"):
            self.list_tree(path.partition(COMMIT)[2].strip("/"), parse_qs(url.query))
        elif path.startswith(f"/api/{REPOSITORY}"):
            self.answer(200, json.dumps({"id": "org/corpus", "sha": COMMIT}).encode())
        elif (
            file := server.root / path.removeprefix(f"/{REPOSITORY}/resolve/{COMMIT}")[1:]
        ).is_file():
            self.send_file(file.read_bytes())
        elif server.hides_missing:
            self.answer(403)
        else:
            self.answer(404, headers={"X-Error-Code": "RepoNotFound"} if "/api/" in path else {})

    def list_tree(self, name, query):
        root, page = self.server.root, int(query.get("page", ["0"])[0])
        is_deep = query["recursive"][0].lower() == "true"
        found = sorted((root / name).glob("**/*" if is_deep else "*"))
        entries = [
            {
                "type": "file" if path.is_file() else "directory",
                "path": str(path.relative_to(root)),
                "size": path.stat().st_size,
                "oid": sha1(str(path).encode()).hexdigest(),
            }
            for path in found[2 * page : 2 * page + 2]
        ]
        following = (
            f"{self.server.url}{urlsplit(self.path).path}?recursive={is_deep}&page={page + 1}"
        )
        link = {"Link": f'<{following}>; rel="next"'} if len(found) > 2 * page + 2 else {}
        self.answer(200, json.dumps(entries).encode(), link)

    def send_file(self, data):
        server, span = self.server, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        fault = next(server.faults, None)
        if fault in (400, 503):
            self.answer(fault)
        elif fault == 429:
            self.answer(429, headers={"Retry-After": "1"})
        elif span and server.has_ranges:
            server.spans.append(int(span[1]))
            span = [None, 0, span[2]] if fault == "from the start" else span
            part = data[int(span[1]) : int(span[2]) + 1][: server.most_bytes]
            whole = {"Content-Range": f"bytes {span[1]}-{int(span[1]) + len(part) - 1}/{len(data)}"}
            self.answer(206, part, whole, fault == "cut")
        else:
            self.answer(200, data, is_cut=fault == "cut")

    def answer(self, status, body=b"", headers=None, is_cut=False):
        self.send_response(status)
        length = {"Content-Length": len(body)} if self.server.has_lengths else {}
        for name, value in (length | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if is_cut else body)

    def log_message(self, *_):
        pass


def serving(root, context=None):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.handle_error = lambda *_: None  # A client may stop reading.
    server.socket = context.wrap_socket(server.socket, True) if context else server.socket
    server.url = f"{'https' if context else 'http'}://127.0.0.1:{server.server_port}"
    server.root, server.faults, server.spans = root, iter(()), []
    server.has_ranges, server.has_lengths, server.password = True, True, False
    server.hides_missing, server.most_bytes = False, None
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def web(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield from serving(tmp_path)


@pytest.fixture
def secure_web(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    words = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    files = ["-keyout", key, "-out", certificate]
    subprocess.run(["openssl", *words.split(), *files], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    yield from serving(tmp_path, context)


def urls(server, job):
    files = sorted(path for path in job.inputs.rglob("*") if path.is_file())
    return [f"{server.url}/{path.relative_to(server.root)}" for path in files]


@pytest.mark.parametrize("kind", ["ranges", "no ranges", "no lengths"])
@pytest.mark.slow
def test_any_web_server_gives_a_local_runs_bytes(kind, job, web, out):
    web.has_ranges, web.has_lengths = kind == "ranges", kind != "no lengths"
    job.run(urls(web, job), out)
    assert outputs(out) == outputs(job.local)
    assert any(web.spans) == (kind == "ranges")
    assert codes(tokenproof.verify(out, workers=1)) == ["inputs-missing"] * (kind == "no lengths")


@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.slow
def test_outages_and_cut_answers_are_retried(has_ranges, job, web, out):
    web.has_ranges, web.faults = has_ranges, iter([None, 503, None, "cut"] * 12)
    job.run(urls(web, job), out)
    assert outputs(out) == outputs(job.local)


@pytest.mark.slow
def test_short_and_misplaced_ranges(job, web, out):
    web.most_bytes, web.faults = 3000, iter([None, None, "from the start"] * 12)
    job.run(urls(web, job), out)
    assert outputs(out) == outputs(job.local)


def test_a_rejected_request_is_not_retried(job, web, out):
    web.faults = iter([400])
    finding = refusal(url := urls(web, job)[0], out, workers=1)
    assert (finding.code, finding.where.file) == ("storage-error", url)
    assert "400" in finding.message


def test_a_server_that_asks_us_to_wait_is_given_that_time(job, web, out, monkeypatch):
    pauses, earlier = [], set(threading.enumerate()) - {threading.current_thread()}

    def sleep(seconds):
        """A thread of an earlier test may still be retrying."""
        (time.sleep if threading.current_thread() in earlier else pauses.append)(seconds)

    monkeypatch.setattr(store, "time", SimpleNamespace(monotonic=lambda: sum(pauses), sleep=sleep))
    web.faults = iter([429] * 20)  # Longer than a server that never answered is otherwise tried.
    job.run(urls(web, job)[0], out)
    assert (len(pauses), min(pauses) >= 1) == (20, True)


@pytest.mark.parametrize("hides_missing", [False, True])
@pytest.mark.slow
def test_a_prepared_folder_on_the_web(hides_missing, job, web):
    web.hides_missing = hides_missing
    assert tokenproof.verify(f"{web.url}/local/train.bin", workers=1).ok
    (job.local.parent / "bare.bin").write_bytes((job.local / "train.bin").read_bytes())
    assert tokenproof.inspect(f"{web.url}/bare.bin").stats["dtype"] == "uint16"
    assert tokenproof.diff(job.local, f"{web.url}/local").ok
    assert tokenproof.verify(f"{web.url}/local/", workers=1).ok


def test_a_login_or_a_signature_is_used_and_never_kept(job, web, out):
    web.password, url = True, f"{web.url}/in/a.jsonl"
    assert refusal(url, out).code == "storage-denied"
    for secret in (f"{url}?signature=s3cret", url.replace("//", "//me:s3cret@")):
        report = job.run([secret], out, overwrite=True)
        assert [entry["path"] for entry in manifest(out)["inputs"]] == [url]
        assert "s3cret" not in f"{report}{(out / 'rejected.jsonl').read_text()}"
    result = command("verify", f"{web.url}/nothing?signature=s3cret")
    assert (result.returncode, "s3cret" in result.stderr) == (2, False)


@pytest.mark.slow
def test_https_needs_a_trusted_certificate(job, secure_web, tmp_path, out, monkeypatch):
    assert "certificate" in refusal(urls(secure_web, job), out).message
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "certificate.pem"))
    job.run(urls(secure_web, job), out)
    assert outputs(out) == outputs(job.local)


@pytest.mark.slow
def test_a_dataset_on_the_hub(job, web, tmp_path, out, bpe):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
    environment |= {"HF_ENDPOINT": web.url, "HF_HOME": str(tmp_path / "home")}
    flags = ["--tokenizer", bpe, "--on-error", "skip", "--include", "*", "-o", out]
    command("prepare", "tokens", job.inputs, *flags[:-1], tmp_path / "plain")
    result = command("prepare", "tokens", f"hf://{REPOSITORY}/in", *flags, env=environment)
    assert result.returncode == 0, result.stderr
    assert outputs(out) == outputs(tmp_path / "plain")
    assert all(f"corpus@{COMMIT}/in/" in entry["path"] for entry in manifest(out)["inputs"])
    assert "inputs-missing" not in command("verify", out, env=environment).stdout
    missing = command("prepare", "tokens", "hf://datasets/org/other", *flags, env=environment)
    assert "input-missing" in missing.stderr
