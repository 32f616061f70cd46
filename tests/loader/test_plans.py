"""Plans. Each token is its own number, so a batch shows exactly where it came from."""

import json
import subprocess
import sys
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import tokenproof
from tests.helpers import ROOT, codes, jsonl, prose, write
from tests.jobs.scale.seaweed import free_ports
from tests.loader import trainer_run
from tests.prepare.chat.conversations import many, model_folder

SIZES, APART = {"a": 1500, "b": 333, "c": 97}, 10_000


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("numbered")
    for number, (name, size) in enumerate(SIZES.items()):
        (APART * number + np.arange(size)).astype("<u4").tofile(folder / f"{name}.bin")
    return folder


def plan(folder, *phases, **more):
    """A phase is its tokens, its length and its weights, and may have a batch size."""
    entries = []
    for tokens, seq_len, weights, *size in phases:
        data = {str(folder / f"{name}.bin"): weight for name, weight in weights.items()}
        entries.append({"tokens": tokens, "seq_len": seq_len, "data": data})
        entries[-1] |= {"batch_size": size[0]} if size else {}
    return {"phase": entries, **more}


def load(given, batch_size=1, state=None, **options):
    loader = tokenproof.load(given, batch_size=batch_size, dtype="uint32", **options)
    if state:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def steps_of(given, batch_size, ranks, state=None, **options):
    """The rows of each step, from all ranks."""
    loaders = [
        load(given, batch_size, state, rank=rank, world_size=ranks, **options)
        for rank in range(ranks)
    ]
    return [
        sorted(row for batch in step for row in batch.x.tolist())
        for step in zip(*loaders, strict=True)
    ]


WEIGHTS = st.dictionaries(st.sampled_from(list(SIZES)), st.integers(1, 5), min_size=1)
PHASE = st.tuples(st.integers(200, 1200), st.sampled_from([2, 4, 8, 16]), WEIGHTS)
PHASES = st.lists(PHASE, min_size=1, max_size=4)
SHUFFLES = st.sampled_from([True, False, "block"])


@given(PHASES, SHUFFLES, st.integers(0, 3))
def test_no_token_repeats_within_its_epoch_and_the_shares_hold(folder, phases, shuffle, seed):
    loader = load(plan(folder, *phases, max_seq_len=16), shuffle=shuffle, seed=seed)
    seen, epochs = {name: set() for name in loader.datasets}, Counter()
    for tokens, seq_len, weights in phases:
        drawn = Counter()
        for batch in islice(loader, tokens // seq_len):
            name, row = loader.datasets[batch.dataset[0]], batch.x[0].tolist()
            assert row == list(range(row[0], row[0] + seq_len)) and (batch.y == batch.x + 1).all()
            assert name.endswith(f"{'abc'[row[0] // APART]}.bin")
            if not seen[name].isdisjoint(row):
                # Each change of length may pass over the rest of a window, as may the file's end.
                window = max(16, SIZES[name[-5]] // 8) if shuffle else 16
                assert len(seen[name]) >= SIZES[name[-5]] - window * (len(phases) - 1) - 32
                seen[name].clear()
                epochs[name] += 1
            seen[name].update(row)
            drawn[name[-5]] += 1
        for name, weight in weights.items():
            assert abs(drawn[name] - tokens // seq_len * weight / sum(weights.values())) < 2.5
    assert next(loader, None) is None
    told = tokenproof.inspect(plan(folder, *phases, max_seq_len=16), dtype="uint32").stats
    assert all(epochs[each["dataset"]] <= each["epochs"] + 0.5 for each in told["datasets"])


@given(PHASES, SHUFFLES, st.sampled_from([(1, 6), (2, 3), (3, 2)]), st.integers(0, 500))
def test_a_step_is_the_same_on_any_ranks_and_after_resuming(folder, phases, shuffle, sizes, stop):
    given = plan(folder, *phases)
    whole, loader = steps_of(given, 6, 1, shuffle=shuffle), load(given, 6, shuffle=shuffle)
    assert len(whole) == len(loader) == sum(tokens // length // 6 for tokens, length, _ in phases)
    assert steps_of(given, *sizes, shuffle=shuffle) == whole
    stop %= len(whole)
    list(islice(loader, stop))
    assert steps_of(given, *sizes, loader.state_dict()) == whole[stop:]
    loader.seek(len(whole) - 1 - stop)
    assert sorted(next(loader).x.tolist()) == whole[-1 - stop]


@given(PHASES, PHASE, st.integers(1, 500), SHUFFLES)
def test_a_run_can_be_changed_from_a_checkpoint_on(folder, phases, later, stop, shuffle):
    loader = load(plan(folder, *phases, max_seq_len=16), shuffle=shuffle)
    before = [batch.x.tolist() for batch in islice(loader, stop)]
    done, left = [], len(before)
    for tokens, seq_len, weights in phases:
        taken = min(left, tokens // seq_len)
        done, left = done + [(taken * seq_len, seq_len, weights)] * bool(taken), left - taken
    changed = plan(folder, *done, later)
    unbroken = steps_of(changed | {"max_seq_len": 16}, 1, 1, shuffle=shuffle)
    assert before + steps_of(changed, 1, 1, loader.state_dict()) == unbroken

    tokens, seq_len, weights = done[-1]
    if tokens == seq_len or len(later[2]) <= len(weights):
        return  # The samples that were read might be the same under the other plan.
    with pytest.raises(tokenproof.Error) as caught:
        load(
            plan(folder, *done[:-1], (tokens - seq_len, seq_len, weights), later),
            1,
            loader.state_dict(),
        )
    assert caught.value.finding.code == "state-mismatch"


def test_a_loader_without_a_plan_is_a_plan_of_one_phase(folder):
    mixture, first = {folder / "a.bin": 3, folder / "b.bin": 1}, (160, 4, {"a": 3, "b": 1})
    plain = load(mixture, 2, seq_len=4, seed=3)
    rows = [sorted(batch.x.tolist()) for batch in islice(plain, 20)]
    annealed = plan(folder, first, (80, 2, {"c": 1, "a": 1}))
    assert rows + steps_of(annealed, 2, 1, plain.state_dict()) == steps_of(annealed, 2, 1, seed=3)
    halves = plan(folder, (40, *first[1:]), (120, *first[1:], 2))
    assert steps_of(halves, 2, 1, seed=3) == rows

    longer = (80, 8, {"a": 1})
    with pytest.raises(tokenproof.Error, match=r"divide.*another seed.*Up to 12.[23]% "):
        load(plan(folder, first, longer), 2, plain.state_dict())
    assert len(steps_of(plan(folder, longer), 2, 1, seed=4)) == 5


def test_a_phase_has_its_own_batch_size_and_passes_over_its_end(folder):
    loader = load(plan(folder, (44, 4, {"a": 1}), (40, 8, {"b": 1}, 2)), 3)
    assert [batch.x.shape for batch in loader] == [(3, 4)] * 3 + [(2, 8)] * 2
    assert list(loader) == []


PLAN = """
[[phase]]
tokens = 4e3
seq_len = 32
data = { web = 0.8, code = 0.2 }

[[phase]]
tokens = 2048
seq_len = 128
batch_size = 2
data = { "./web/" = 1, chat = 1 }
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    model = model_folder(folder / "model")
    for seed, name in enumerate(("web", "code")):
        source = write(folder / f"{name}.jsonl", jsonl(prose(seed, 30)))
        tokenproof.prepare_tokens(source, folder / name, model, eot="<pad>")
    tokenproof.prepare_chat(
        [r for r in many(30, 3) if len(r["messages"]) < 4], folder / "chat", model
    )
    return write(folder / "plan.toml", "\ufeff" + PLAN.replace("\n", "\r\n"))


def test_inspect_shows_a_plan(run):
    report = tokenproof.inspect(run)
    web, code, chat = report.stats["datasets"]
    assert (web["tokens"], code["tokens"], chat["tokens"]) == (3200 + 1024, 800, 1024)
    assert (chat["epochs"], report.stats["phases"][1]["datasets"][1]["share"]) == (0.8, 0.5)
    assert f"{'▂' * 40}{' ' * 20}  {run.parent / 'code'}" in report.as_text()
    assert "Epochs of each dataset" in report._repr_html_()


@pytest.mark.parametrize("shuffle", [True, "block"])
def test_sources_trace_and_exclude_work_across_phases(run, shuffle):
    options = {"batch_size": 2, "world_size": 2, "shuffle": shuffle}
    loader, steps = tokenproof.load(run, rank=1, **options), {}
    for step, batch in enumerate(loader):
        traced = tokenproof.trace(run, step, **options).stats["documents"]
        own = [(e["dataset"], e["document"], e["row"]) for e in traced if e["rank"] == 1]
        assert own == [(e["dataset"], e["document"], e["row"]) for e in loader.sources(step)]
        assert all(loader.datasets[batch.dataset[row]] == name for name, _, row in own)
        for entry in traced:
            steps.setdefault((entry["dataset"], entry["document"]), set()).add(step)
    listed = [{"dataset": name, "document": number} for name, number in steps]
    found = tokenproof.trace(run, f"0:{len(loader)}", documents=listed, **options).stats[
        "documents"
    ]
    assert {(e["dataset"], e["document"]): set(e["steps"]) for e in found} == steps
    masked = tokenproof.load(run, rank=1, exclude=listed, **options)
    assert all((batch.y == -100).all() for batch in masked)


def test_torch_reads_a_plan_once(run):
    loader = tokenproof.load(run, batch_size=4)
    batches = DataLoader(loader.torch_dataset(), batch_size=None, num_workers=2)
    for ours, theirs in zip(batches, tokenproof.load(run, batch_size=4), strict=True):
        assert np.array_equal(ours.x, theirs.x) and np.array_equal(ours.dataset, theirs.dataset)
    assert batches.dataset.state_after(32)["position"] == 127
    with pytest.raises(Exception, match="would repeat it"):
        next(iter(batches))


def test_trainer_keeps_the_order_of_phases_or_says_why_not(run, tmp_path):
    with pytest.raises(tokenproof.Error, match="differ in seq_len"):
        tokenproof.load(run).trainer_dataset()
    phases = [
        {"tokens": n * 32, "seq_len": 32, "data": run.parent / d}
        for n, d in ((3, "web"), (9, "code"))
    ]
    expected = [batch.x[0].tolist() for batch in tokenproof.load({"phase": phases}, batch_size=1)]
    rows = tokenproof.load({"phase": phases}, batch_size=1).trainer_dataset()
    batches = DataLoader(rows, batch_size=2)
    assert [row[:-1] for batch in batches for row in batch["input_ids"].tolist()] == expected
    with pytest.raises(tokenproof.Error, match="sequential"):
        list(DataLoader(rows, batch_size=2, sampler=[5, 1, 7, 0]))
    trainer_run.train(tokenproof.load({"phase": phases}, batch_size=1).trainer_dataset(), tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("tokens = 2048", "token = 2048", "Phase 2, token: there is no such key"),
        ("tokens = 2048", "", "Phase 2, tokens: it is missing"),
        ("4e3", '"4B"', "Phase 1, tokens: it must be a whole number"),
        ("4e3", "inf", "Phase 1, tokens"),
        ("2048", "128", "Phase 2, tokens: they do not fill one step"),
        ("seq_len = 32", "seq_len = 48", "Phase 1, seq_len: 48 does not divide"),
        ("batch_size = 2", "batch_size = true", "Phase 2, batch_size"),
        ("batch_size = 2", "max_seq_len = 256", "Move it above"),
        ("code = 0.2", "code = -1", "Phase 1, data: the weight of code"),
        ("code = 0.2", "code.v2 = 1", "Phase 1, data: the weight of code"),
        ("code = 0.2", '"./web" = 1', "named twice"),
        ("chat = 1", "chats = 1", "Phase 2, data"),
        ("code = 0.2", "chat = 1", "Phase 1, data: The longest row"),
        ("[[phase]]", "[phase]", "not valid TOML"),
    ],
)
def test_a_mistake_is_named_before_the_first_batch(run, old, new, words):
    with pytest.raises(tokenproof.Error) as caught:
        tokenproof.load(write(run.with_name("wrong.toml"), PLAN.replace(old, new)))
    assert words in str(caught.value)


def test_from_a_text_to_its_steps(tmp_path, out):
    texts = prose(1, 60)
    texts[7] += " The Zebra-ferry sank."
    texts[41] = "斑马渡轮 zebra FERRY " + texts[41]
    tokenproof.prepare_tokens(write(tmp_path / "a.jsonl", jsonl(texts)), out)
    loader = tokenproof.load(out, 32, 3, epochs=1)
    held = [{entry["document"] for entry in loader.sources(step)} for step in range(len(loader))]
    for text, documents in (("zebra ferry", [7, 41]), ("斑", [41]), ("zebr", [])):
        report = tokenproof.trace(out, None, 32, 3, find=text, list=tmp_path / "list.jsonl")
        lines = list(map(json.loads, (tmp_path / "list.jsonl").read_text().splitlines()))
        assert [entry["document"] for entry in lines] == documents and codes(report) == []
        for entry in lines:
            assert entry["steps"] == [n for n, own in enumerate(held) if entry["document"] in own]


def test_inspect_gives_tokens_by_input_and_finds_odd_documents(tmp_path, out):
    good = [f"Story {n} is about a ferry." for n in range(20)]
    odd = [
        "\n".join(prose(2, 80)) + "spam and eggs " * 40,
        "QUJD" * 20 + "".join(map(str, range(400))),
    ]
    files = [write(tmp_path / "a.jsonl", jsonl(good)), write(tmp_path / "b.jsonl", jsonl(odd))]
    tokenproof.prepare_tokens(files, out)
    report = tokenproof.inspect(out, list=tmp_path / "odd.jsonl")
    sizes = [sum(len(text.encode()) + 1 for text in texts) for texts in (good, odd)]
    assert list(report.stats["splits"]["train"]["inputs"].values()) == sizes
    lines = list(map(json.loads, (tmp_path / "odd.jsonl").read_text().splitlines()))
    assert [(e["document"], e["reason"].split()[0]) for e in lines] == [
        (20, "repeats"),
        (21, "holds"),
    ]
    tokenproof.convert(out, tmp_path / "clean", exclude=tmp_path / "odd.jsonl")
    assert codes(tokenproof.inspect(tmp_path / "clean", list=tmp_path / "none.jsonl")) == []


@pytest.mark.slow
def test_a_run_on_two_processes_is_killed_and_goes_on_on_one(run, tmp_path):
    def losses(name, ranks, killed_at=-1):
        launcher = [
            "-m",
            "torch.distributed.run",
            f"--nproc-per-node={ranks}",
            "--local-addr=127.0.0.1",
        ]
        launcher += ["--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}"]
        words = [ROOT / "tests/loader/plan_run.py", plan_file, tmp_path / name, str(killed_at)]
        done = subprocess.run([sys.executable, *launcher, *words], capture_output=True, timeout=200)
        assert (done.returncode == 0) == (killed_at < 0), done.stderr.decode()
        return list(map(float, (tmp_path / f"{name}.losses").read_text().split()))

    plan_file = write(run.with_name("even.toml"), PLAN.replace("batch_size = 2", ""))
    unbroken = losses("unbroken", 2)
    assert len(losses("broken", 2, killed_at=29)) == 29 and len(unbroken) == 31 + 4
    assert losses("broken", 1) == pytest.approx(unbroken, rel=1e-4)
