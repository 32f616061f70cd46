import pytest

from tests.conftest import from_hub
from tests.prepare.bert.cases import UNCASED
from tokenproof.tokenizer.hub import find_file


@pytest.fixture(scope="session")
def vocab_of():
    return lambda name: from_hub(lambda: find_file(name, "vocab.txt")[0])


@pytest.fixture(scope="session")
def vocab(vocab_of):
    return vocab_of(UNCASED)
