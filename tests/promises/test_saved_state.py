"""Saved loader states stand for an order, so that order may never change."""

from itertools import islice

import numpy as np

import tokenproof

STATE = {
    "format": "tokenproof-loader",
    "version": 1,
    "position": 160,
    "seed": 5,
    "shuffle": True,
    "seq_len": 4,
    "data": [
        {"tokens": 401, "fingerprint": "93d354e70e9a9d6ed01e3421fb90fa90", "sha256": None},
        {"tokens": 201, "fingerprint": "1dcb584f6e512b511755b7f7f87fe029", "sha256": None},
    ],
    "slots": [196608, 65536],
}


def test_a_version_1_state_goes_on_as_it_did(tmp_path):
    np.arange(401, dtype="<u2").tofile(tmp_path / "a.bin")
    np.arange(1000, 1201, dtype="<u2").tofile(tmp_path / "b.bin")
    loader = tokenproof.load({tmp_path / "a.bin": 3, tmp_path / "b.bin": 1}, 4, 4, dtype="uint16")
    loader.load_state_dict(STATE)
    assert [x[:, 0].tolist() for x, _ in islice(loader, 2)] == [
        [164, 184, 1024, 244],
        [360, 124, 1000, 180],
    ]
