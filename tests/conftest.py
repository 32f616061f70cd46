import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import tokenproof
from tests import tiny_tokenizers
from tests.helpers import ROOT, stored_texts, write
from tokenproof.inputs import reader
from tokenproof.tokenizer.opening import find_tokenizer

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0")
# The models are tiny, and idle threads would spin on the cores that other tests need.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("TOKENPROOF_TEST_EXAMPLES", "40")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def chunk_bytes(monkeypatch):
    """Call it with a size, to make a small input span many chunks."""
    return lambda size: monkeypatch.setattr(reader, "CHUNK_BYTES", size)


@pytest.fixture
def read(tmp_path_factory):
    """The documents that `prepare_tokens` finds in a file of that name and content."""

    def documents(name, data, **options):
        folder = tmp_path_factory.mktemp("read")
        options.setdefault("workers", 1)
        tokenproof.prepare_tokens(write(folder / name, data), folder / "out", **options)
        return stored_texts(folder / "out")

    return documents


@pytest.fixture(scope="session")
def bpe(tmp_path_factory):
    return tiny_tokenizers.bpe(tmp_path_factory.mktemp("bpe"))


def from_hub(fetch):
    """Offline, the test is skipped, except in CI."""
    try:
        return fetch()
    except tokenproof.Error as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"needs the Hugging Face hub: {error}")


@pytest.fixture(scope="session")
def modern():
    """The folder that tools/modern_tokenizers.py builds: Llama 3, Qwen, Mistral and Tekken."""
    # PYTHONPATH may hold tokenizers 1, under which transformers does not run.
    environment = {**os.environ, "PYTHONPATH": ""}
    script = [sys.executable, ROOT / "tools" / "modern_tokenizers.py"]
    built = subprocess.run(script, capture_output=True, text=True, env=environment)
    if built.returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs PyPI: {built.stderr[-500:]}")
    return Path(built.stdout.splitlines()[-1])


@pytest.fixture(scope="session")
def real(hub, modern):
    """The path of a real tokenizer, by its hub name or its place in `modern`."""

    def path(name):
        if not (modern / name).exists():
            return hub(name)
        return modern / name if (modern / name).is_file() else modern / name / "tokenizer.json"

    return path


@pytest.fixture(scope="session")
def hub():
    """The path of a real tokenizer.json."""
    return lambda name: from_hub(lambda: find_tokenizer(name).path)
