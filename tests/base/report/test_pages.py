"""Every command's page, in real Chromium."""

import json
import os
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import hf_hub_download

import tokenproof
from tests import tiny_tokenizers
from tests.cli.test_command_line import commands
from tests.helpers import ROOT, command, jsonl, require_program, slow_except, write
from tests.prepare.chat.conversations import chat, lines, many, model_folder
from tests.prepare.entropy.recorded_files import HUB
from tokenproof.cli.commands import build_parser
from tokenproof.cli.main import main
from tokenproof.tokenizer.opening import find_tokenizer

HOSTILE = "<img src=x onerror=alert(1)><script>document.title=1<\\/script>\x1b[2J\u202e\"'{{7*7}}"
BROWSER_FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking"
BROWSER_FLAGS += " --disable-component-update --disable-sync --no-proxy-server"
OUR_TAGS = {"html", "head", "meta", "title", "style", "body", "header", "main", "h1", "h2", "h3"}
OUR_TAGS |= {"h4", "p", "dl", "dt", "dd", "div", "span", "code", "pre", "bdi", "small", "em", "hr"}
OUR_TAGS |= {"table", "thead", "tbody", "tr", "th", "td", "svg", "rect", "line", "article"}
OUR_TAGS |= {"details", "summary", "mark"}

pytestmark = pytest.mark.xdist_group("browser")


@pytest.fixture(scope="module")
def browser():
    found = require_program("chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = [*BROWSER_FLAGS.split(), "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=found, args=flags)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Inputs whose names and text are all hostile."""
    folder = tmp_path_factory.mktemp("made") / HOSTILE.replace("/", "")
    texts = [HOSTILE, *(f"Story {'and on ' * number}" for number in range(20))]
    records = "".join(json.dumps({"id": HOSTILE, "text": text}) + "\n" for text in texts)
    source, other = write(folder / "a.jsonl", records), write(folder / "b.jsonl", jsonl(["<b>"]))
    tokenproof.prepare_tokens(source, folder / "a")
    tokenproof.prepare_tokens(other, folder / "b")
    tokenproof.prepare_entropy(source, folder / "shards", HUB, workers=1)
    chats = write(folder / "chats.jsonl", lines([chat(HOSTILE, HOSTILE), *many(20)]))
    tokenproof.prepare_chat(chats, folder / "chat", model_folder(folder / "chat-model"))
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a"]
    yield SimpleNamespace(
        servers=(servers := ExitStack()),
        folder=folder,
        source=source,
        chats=chats,
        quiz=write(folder / "quiz.jsonl", jsonl([HOSTILE])),
        text=write(folder / "a.txt", "a a a\na a\n\na a\na\n"),
        vocab=write(folder / "vocab.txt", "\n".join(words)),
        good=tiny_tokenizers.bpe(folder / "good"),
        bad=tiny_tokenizers.bpe(folder / "bad", special=(HOSTILE,), decoder=None),
    )
    servers.close()


def faulty_model(made):
    from tests.check.model import tiny

    tiny.bert().save_pretrained(made.folder / "model")
    (broken := tiny.bert()).encoder.layer[1].output.dense.bias.data += 0.1
    broken.encoder.layer[1].output.dense.weight.data *= 1.1
    return [made.folder / "model", "--against", tiny.export_bert(made.folder / "m.onnx", broken)]


def faulty_server(made):
    from examples.export_gguf import export
    from tests.check.server.conftest import SMOLLM2, require_program, save_model
    from tests.check.server.running import llama_server

    require_program("llama-server")
    find_tokenizer(SMOLLM2).settings("tokenizer_config.json")
    original = save_model(made.folder / "served", Path(hf_hub_download(SMOLLM2, "tokenizer.json")))
    file = export(original, made.folder / "served.gguf")
    url = made.servers.enter_context(llama_server(file, "--chat-template", "chatml"))
    return [url, "--against", original, "--data", made.chats, "--limit", 2]


def faulty_weights(made):
    from tests.check.weights import models

    models.save_adapter(adapter := made.folder / "adapter", models.save_base(made.folder / "base"))
    merged = models.save_merged(
        made.folder / "merged", adapter, scale=lambda name: ".1." not in name
    )
    return [merged, "--against", adapter]


def faulty_trainer(made):
    lines = [
        f"import sys; sys.path[0] = {str(ROOT)!r}",
        "from tests.check.trainer import setups",
        f"own = setups.tokenizer(); own.decode = lambda *_, **__: {HOSTILE!r}",
        "setups.trainer(setups.model(is_causal=False), own=own).train()",
    ]
    return [write(made.folder / "train.py", "\n".join(lines))]


# The arguments, the start of the verdict, and a picture with how many of its parts must show.
PAGES = {
    "prepare tokens": (lambda m: [m.source, "-o", m.folder / "c"], "Prepared", ".chart rect", 4),
    "prepare chat": (
        lambda m: [m.chats, "-o", m.folder / "f", "--tokenizer", m.folder / "chat-model"],
        "Prepared",
        "dd",
        4,
    ),
    "inspect on chat data": (lambda m: [m.folder / "chat"], "/", ".trained", 4),
    "prepare bert": (
        lambda m: [m.text, "-o", m.folder / "d", "--vocab", m.vocab],
        "Prepared",
        "dd",
        4,
    ),
    "prepare entropy": (
        lambda m: [m.text, "-o", m.folder / "e", "--model", HUB],
        "Prepared",
        "dd",
        3,
    ),
    "patch stats": (lambda m: [m.folder / "shards"], "Mean patch size", ".chart rect", 3),
    "patch calibrate": (lambda m: [m.folder / "shards"], "Mean patch size", ".chart rect", 3),
    "patch view": (lambda m: [m.folder / "shards"], "Document 0", ".entropies .start", 10),
    "verify": (lambda m: [m.folder / "a"], "OK", "dd", 3),
    "diff": (lambda m: [m.folder / "a", m.folder / "b"], "DIFFERENT", ".chip.differs", 4),
    "inspect": (lambda m: [m.folder / "a"], "/", ".chart rect", 4),
    "trace": (
        lambda m: [m.folder / "a", "--step=0", "--seq-len=400", "--batch-size=2", "--shuffle=none"],
        "Step 0",
        "tr",
        5,
    ),
    "convert": (lambda m: [m.folder / "a", "-o", m.folder / "g"], "Converted", "dd", 4),
    "check overlap": (lambda m: [m.folder / "a", "--against", m.quiz], "FOUND", "mark", 2),
    "check tokenizer": (
        lambda m: [m.good, m.bad, m.folder, "--against", m.good],
        "FAILED",
        ".grid td.fault",
        2,
    ),
    "check model": (faulty_model, "FAILED", ".chart .fault rect", 3),
    "check trainer": (faulty_trainer, "FAILED", ".chart .fault rect", 2),
    "check weights": (faulty_weights, "FAILED", ".heatmap td.fault", 7),
    "check server": (faulty_server, "FAILED", ".chip.differs", 2),
}


def opened(browser, path, width=1100):
    page, requests = browser.new_page(viewport={"width": width, "height": 800}), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    assert requests == [path.as_uri()]
    return page


def test_every_command_is_tried():
    assert {parser.prog for parser in commands(build_parser())} == {
        f"tokenproof {name.partition(' on ')[0]}" for name in PAGES
    }


@pytest.mark.parametrize(
    "name", slow_except(PAGES, "diff", "inspect", "inspect on chat data", "trace")
)
def test_the_verdict_comes_first_and_text_stays_text(name, made, browser, tmp_path, capsys):
    arguments, verdict, picture, least = PAGES[name]
    path = tmp_path / "new" / "page.html"
    words = name.partition(" on ")[0].split()
    assert main([*words, "--html", str(path), *map(str, arguments(made))]) in (0, 1)
    page = opened(browser, path)
    text = page.inner_text("body")
    assert text.startswith(verdict)
    assert not set(text + capsys.readouterr().out) & set("\x1b\u202e")
    tags = Counter(page.evaluate("[...document.querySelectorAll('*')].map(each => each.localName)"))
    assert (tags.keys() - OUR_TAGS, tags["style"]) == (set(), 1)
    assert name == "verify" or name.startswith("patch") or "<img src=x" in text
    assert sum(part.is_visible() for part in page.locator(picture).all()) >= least
    if folder := os.environ.get("TOKENPROOF_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png", full_page=True)
    narrow = opened(browser, path, width=400)
    assert narrow.evaluate("document.documentElement.scrollWidth") <= 400


def test_a_report_shows_itself_in_a_notebook(made, browser):
    by_hand = tokenproof.Report([tokenproof.Finding("mine", "fault", HOSTILE)])
    for report, verdict in ((tokenproof.inspect(made.folder / "a"), "/"), (by_hand, "FAILED")):
        (page := browser.new_page()).set_content(f"<h1>Notebook</h1>{report._repr_html_()}")
        text = page.frame_locator("iframe").locator("body").inner_text()
        assert text.startswith(verdict) and "<img src=x" in text
        assert page.locator("body > *").count() == 2


def test_right_to_left_text_starts_on_the_right(made, browser, tmp_path):
    tokenproof.prepare_tokens([{"text": "שלום עולם, זהו מבחן."}], tmp_path / "data", made.good)
    assert main(["inspect", str(tmp_path / "data"), "--html", str(tmp_path / "page.html")]) == 0
    first, second = opened(browser, tmp_path / "page.html").locator(".sequence span").all()[:2]
    assert first.bounding_box()["x"] > second.bounding_box()["x"] > 550


def test_a_run_that_fails_replaces_the_page_of_one_that_passed(made, tmp_path):
    page = tmp_path / "page.html"
    assert command("verify", made.folder / "a", "--html", page).returncode == 0
    assert command("verify", tmp_path / "gone", "--html", page).returncode == 2
    assert "<h1>Could not run.</h1>" in page.read_text()


def test_a_page_never_replaces_data(made):
    ids = made.folder / "b" / "train.bin"
    before = ids.read_bytes()
    assert command("verify", made.folder / "a", "--html", ids).returncode == 2
    assert ids.read_bytes() == before
