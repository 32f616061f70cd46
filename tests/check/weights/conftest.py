import shutil

import pytest

from tests.check.weights import models


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return models.save_base(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def adapter(base, tmp_path_factory):
    models.save_adapter(folder := tmp_path_factory.mktemp("adapter"), base)
    return folder


@pytest.fixture(scope="session")
def sound_merge(adapter, tmp_path_factory):
    return models.save_merged(tmp_path_factory.mktemp("merged"), adapter)


@pytest.fixture
def merged(sound_merge, tmp_path):
    """A copy, which a test may damage."""
    return shutil.copytree(sound_merge, tmp_path / "merged")
