"""Real inference servers on loopback, with their telemetry and cloud features off."""

import os
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, build_opener

from tests.jobs.scale.seaweed import free_ports


@contextmanager
def _serving(words, port, ready_path, environment=()):
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            list(map(str, words)),
            stdout=log,
            stderr=log,
            env=os.environ | dict(environment),
            start_new_session=True,
        )
        try:
            deadline = time.monotonic() + 180
            while not _answers(url + ready_path):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(log.read()[-3000:].decode(errors="replace"))
                time.sleep(0.05)
            yield url
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, 9)
            process.wait()


def _answers(url):
    with suppress(OSError), build_opener(ProxyHandler({})).open(url, timeout=5):
        return True
    return False


def llama_server(model, *flags):
    [port] = free_ports(1)
    own = ["--host", "127.0.0.1", "--port", port, "--offline", "--no-ui", "--cache-ram", 0]
    return _serving(["llama-server", "-m", model, *own, *flags], port, "/health")


@contextmanager
def ollama(home):
    """Gives the URL, and a function that creates a model from the text of a Modelfile."""
    [port] = free_ports(1)
    environment = {"HOME": str(home), "OLLAMA_NO_CLOUD": "1", "OLLAMA_HOST": f"127.0.0.1:{port}"}

    def create(name, text, *flags):
        (home / "Modelfile").write_text(text)
        words = ["ollama", "create", name, "-f", home / "Modelfile", *flags]
        subprocess.run(words, env=os.environ | environment, check=True, capture_output=True)

    with _serving(["ollama", "serve"], port, "/api/version", environment) as url:
        yield url, create


def vllm_renderer(model, *flags):
    """All of vLLM's server but the engine, which needs a GPU."""
    [port] = free_ports(1)
    environment = dict.fromkeys(["VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE"], "1")
    # Without its own address, vLLM would find it by opening a socket to the outside.
    environment |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_HOST_IP": "127.0.0.1"}
    environment["CUDA_VISIBLE_DEVICES"] = ""  # Otherwise it rejects a Triton that has no GPU.
    words = ["vllm", "launch", "render", model, "--host", "127.0.0.1", "--port", port, *flags]
    return _serving(words, port, "/v1/models", environment)
