import os

import pytest
from hypothesis import HealthCheck, settings

import tokenproof
from tests import tiny_tokenizers
from tests.helpers import stored_texts, write
from tokenproof.encoders.tokenizer_file import find_tokenizer
from tokenproof.records import reader

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0")
# The models are tiny, and idle threads would spin on the cores that other tests need.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("TOKENPROOF_TEST_EXAMPLES", "60")),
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
def hub():
    """The path of a real tokenizer.json."""
    return lambda name: from_hub(lambda: find_tokenizer(name).path)
