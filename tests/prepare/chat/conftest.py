import pytest

from tests.prepare.chat.conversations import model_folder


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A small tokenizer with the ChatML template."""
    return model_folder(tmp_path_factory.mktemp("model"))
