"""Training from a server: the same batches as from a disk, for few more bytes than are used."""

import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice

import numpy as np
import pytest
from torch.utils.data import DataLoader

import tokenproof
from tests.helpers import prose
from tests.prepare.chat.conversations import many, model_folder
from tokenproof.base.storage import store
from tokenproof.loader import blocks, reading

SEQ_LEN, BATCH_SIZE = 250, 8


class Ranges(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, self.server.root / self.path[1:]
        if server.failures > 0 or not path.is_file():
            server.failures -= server.failures > 0
            self.send_error(503 if path.is_file() else 404)
            return
        data = path.read_bytes()
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or f"bytes=0-{len(data)}")
        part = data[int(span[1]) : int(span[2]) + 1]
        server.sent.append(len(part))
        self.send_response(206)
        last = int(span[1]) + len(part) - 1
        self.send_header("Content-Range", f"bytes {span[1]}-{last}/{len(data)}")
        self.send_header("Content-Length", len(part))
        self.end_headers()
        self.wfile.write(part)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    model, texts = model_folder(folder / "model"), [{"text": t} for t in prose(1, 2000, 200)]
    for layout in ("bin", "megatron", "llmc", "datatrove"):
        tokenproof.prepare_tokens(texts, folder / layout, model, layout=layout, workers=1)
    tokenproof.prepare_chat(many(300), folder / "chat", model, pack=True, max_length=SEQ_LEN)
    return folder


@pytest.fixture
def server(data, monkeypatch):
    """Blocks are made small, so that the data has several windows."""
    monkeypatch.setattr(blocks, "BLOCK_TOKENS", 32 * SEQ_LEN)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Server(("127.0.0.1", 0), Ranges) as server:
        server.root, server.sent, server.failures = data, [], 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def load(path, **options):
    return tokenproof.load(path, SEQ_LEN, BATCH_SIZE, **{"shuffle": "block", **options})


def assert_same(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        for name in ("x", "y", "position_ids"):
            assert np.array_equal(getattr(one, name), getattr(other, name))


@pytest.mark.parametrize("name", ["bin", "megatron", "llmc", "datatrove", "chat"])
@pytest.mark.slow
def test_a_pass_gives_the_local_batches_and_fetches_each_byte_about_once(name, data, server):
    options = {"epochs": 1, "boundaries": True, "exclude": [{"document": 5}]}
    load(f"{server.url}/{name}")
    assert sum(server.sent) < 20_000
    assert_same(remote := load(f"{server.url}/{name}", **options), load(data / name, **options))
    stored = sum(path.stat().st_size for path in (data / name).iterdir())
    assert 0.7 * stored < sum(server.sent) < 1.3 * stored
    assert remote.sources(2) == load(data / name).sources(2)


def test_the_cache_is_bounded(data, server, monkeypatch):
    monkeypatch.setattr(reading, "_BLOCKS_KEPT", 3)
    assert_same(load(f"{server.url}/bin", epochs=1), load(data / "bin", epochs=1))
    assert sum(server.sent) > 2 * (data / "bin/train.bin").stat().st_size


@pytest.mark.parametrize(
    ("weights", "ranks"), [((1,), 2), ((1,), 8), ((1,), 5), ((1,), 64), ((7, 3), 4)]
)
def test_a_rank_fetches_little_more_than_it_uses(weights, ranks, data, server):
    def mixture(root):
        return {f"{root}/{name}": w for name, w in zip(("bin", "megatron"), weights, strict=False)}

    options = {"epochs": 1, "rank": 1, "world_size": ranks}
    remote, batches = load(mixture(server.url), **options), list(load(mixture(data), **options))
    server.sent.clear()
    assert_same(remote, batches)
    used = 2 * sum(batch.x.size for batch in batches)
    # A pass over a mixture ends in the middle of one dataset's blocks.
    assert sum(server.sent) < (1.25 if len(weights) == 1 else 1.7) * used
    assert len(server.sent) < sum(map(len, (batch.x for batch in batches))) / 4


def test_the_plain_shuffle_works_and_names_the_better_one(data, server):
    with pytest.warns(UserWarning, match='shuffle="block"'):
        remote = load({f"{server.url}/bin": 2, data / "chat": 1}, shuffle=True)
    local = load({data / "bin": 2, data / "chat": 1}, shuffle=True)
    assert_same(islice(remote, 7), islice(local, 7))
    assert remote.state_dict() == local.state_dict()


def test_a_short_outage_is_retried_and_after_a_long_one_the_state_resumes(
    data, server, monkeypatch
):
    remote, taken = load(f"{server.url}/bin", epochs=1), []
    monkeypatch.setattr(store, "PATIENCE_SECONDS", 2)
    server.failures = 5
    taken += islice(remote, 3)
    server.failures = 10**9
    with pytest.raises(tokenproof.Error, match="no proper answer"):
        taken.extend(remote)
    state, expected = remote.state_dict(), list(load(data / "bin", epochs=1))
    server.failures = 0
    resumed = tokenproof.load(data / "bin", SEQ_LEN, BATCH_SIZE, epochs=1)
    resumed.load_state_dict(state)
    assert_same([*taken, *resumed], expected)
    assert_same([*taken, *remote], expected)


def test_a_file_that_is_cut_on_the_server(data, server, tmp_path):
    tokenproof.prepare_tokens([{"text": "a" * 50_000}], data / "cut")
    remote = load(f"{server.url}/cut", shuffle=False, epochs=1)
    (data / "cut/train.bin").write_bytes(b"a" * 49_000)
    with pytest.raises(tokenproof.Error, match="cut after"):
        list(remote)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.slow
def test_forked_workers_read_a_bucket_that_their_parent_has_used(data, bucket):
    next(remote := load(bucket.upload(data / "bin", "data"), epochs=1))
    next(local := load(data / "bin", epochs=1))
    workers = DataLoader(remote.torch_dataset(), batch_size=None, num_workers=2, timeout=60)
    assert_same(workers, local)
