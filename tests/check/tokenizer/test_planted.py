"""Each check stays quiet on a healthy folder, and fails on one planted fault."""

import copy

import pytest

from tests.check.tokenizer import folders
from tests.check.tokenizer.folders import BOS, CLOSE, OPEN, PAD, TEMPLATE, faults
from tests.helpers import codes, write
from tests.tiny_tokenizers import END
from tokenproof.tokenizer.json_tokenizer import IS_COMPILED

ALONE, AGAINST = {}, {}


def planted(cases, code, stage, text=None, make=folders.chat):
    def register(edit):
        cases[edit.__name__] = make, edit, code, stage, text
        return edit

    return register


@pytest.mark.parametrize("make", [folders.chat, folders.wordpiece, folders.byte_fallback])
def test_healthy_folders_pass_alone_and_against_a_copy(make, tmp_path):
    report = make(tmp_path / "a").check(against=make(tmp_path / "b").save())
    assert not faults(report)
    assert report.stats["probes"] > 300


def test_loss_by_design_names_its_stage(tmp_path):
    notes = folders.wordpiece(tmp_path).check().findings
    assert {(note.code, note.where.field) for note in notes} >= {
        ("loss-by-design", "normalizer"),
        ("loss-by-design", "pre_tokenizer"),
        ("unknown-tokens", "model"),
    }


@planted(ALONE, "round-trip", "decoder", " ")
def no_decoder(folder):
    folder.file["decoder"] = None


@planted(ALONE, "round-trip", "decoder", make=folders.wordpiece)
def decoder_with_another_prefix(folder):
    folder.file["decoder"]["prefix"] = "@@"


@planted(ALONE, "round-trip", "decoder", make=folders.byte_fallback)
def decoder_without_byte_fallback(folder):
    del folder.file["decoder"]["decoders"][1]


@planted(ALONE, "round-trip", "model", make=folders.byte_fallback)
def characters_vanish(folder):
    folder.file["model"] |= {"byte_fallback": False, "unk_token": None}


@planted(ALONE, "bytes-missing", "model", "~")
def byte_without_token(folder):
    folder.rename("~", "<hole>")


@planted(ALONE, "bytes-missing", "model", "\U00080000", make=folders.byte_fallback)
def fallback_byte_without_token(folder):
    folder.rename("<0xF2>", "<hole>")


@planted(ALONE, "stream-differs", "decoder", " .")
def decoder_rewrites_sent_text(folder):
    tidy = {"type": "Replace", "pattern": {"String": " ."}, "content": "."}
    folder.file["decoder"] = {"type": "Sequence", "decoders": [folder.file["decoder"], tidy]}


@planted(ALONE, "stored-truncation", "truncation", "a a a")
def truncation(folder):
    limits = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    folder.file["truncation"] = limits


@planted(ALONE, "stored-padding", "padding", "a")
def padding(folder):
    pad = {"pad_id": folder.vocab[PAD], "pad_type_id": 0, "pad_token": PAD}
    folder.file["padding"] = {"strategy": {"Fixed": 16}, "direction": "Right", **pad}


@planted(ALONE, "stored-dropout", "model")
def dropout(folder):
    folder.file["model"]["dropout"] = 0.1


@planted(ALONE, "id-out-of-range", "vocab_size", PAD)
def pad_without_row(folder):
    folder.config["vocab_size"] = folder.vocab[PAD]


@planted(ALONE, "id-out-of-range", "vocab_size")
def text_config_is_too_small(folder):
    folder.config["text_config"] = {"vocab_size": 100}


@planted(ALONE, "id-shared", "model")
def two_tokens_one_id(folder):
    folder.vocab["b"] = folder.vocab["a"]


@planted(ALONE, "id-renumbered", "added_tokens", "<|late|>")
def gap_before_an_added_token(folder):
    folder.file["added_tokens"].append(folder.added(PAD) | {"id": 300, "content": "<|late|>"})


@planted(ALONE, "template-id-wrong", "post_processor", make=folders.wordpiece)
def separator_with_another_id(folder):
    folder.file["post_processor"]["sep"][1] = 3


@planted(ALONE, "stop-token-missing", "eos_token_id", CLOSE)
def reply_never_stops(folder):
    folder.settings["eos_token"] = END
    folder.config["eos_token_id"] = folder.generation["eos_token_id"] = folder.vocab[END]


@planted(ALONE, "stop-token-missing", "eos_token_id", CLOSE)
def only_generate_does_not_stop(folder):
    folder.generation["eos_token_id"] = folder.vocab[END]


@planted(ALONE, "pad-is-eos", "pad_token", CLOSE)
def pad_closes_replies(folder):
    folder.settings["pad_token"] = CLOSE


@planted(ALONE, "template-marker-split", "chat_template", OPEN)
def marker_is_no_token(folder):
    folder.rename(OPEN, "<|reserved|>")


@planted(ALONE, "template-marker-split", "chat_template")
def marker_splits_beside_a_word(folder):
    folder.added(OPEN)["single_word"] = True


@planted(ALONE, "template-text-lost", "chat_template", f"{CLOSE}\n")
def marker_swallows_the_line_break(folder):
    folder.added(CLOSE)["rstrip"] = True


@planted(ALONE, "template-drops-text", "chat_template")
def template_skips_replies(folder):
    folder.settings["chat_template"] = TEMPLATE.replace("messages", "messages if m.role == 'user'")


@planted(ALONE, "template-broken", "chat_template")
def template_in_its_own_file_is_cut(folder):
    write(folder.path / "chat_template.jinja", TEMPLATE[:60])


@planted(ALONE, "double-bos", "chat_template", BOS)
def template_and_processor_add_bos(folder):
    folder.settings["chat_template"] = "{{ bos_token }}" + TEMPLATE
    folder.lead_with(BOS)


@planted(ALONE, "double-bos", "post_processor", "a")
def processor_adds_bos_twice(folder):
    folder.lead_with(BOS, BOS)


@planted(ALONE, "merges-missing", "model", "th")
def first_merge_lost(folder):
    del folder.file["model"]["merges"][0]


@planted(ALONE, "merges-missing", "model")
def all_merges_lost(folder):
    folder.file["model"]["merges"] = []


@planted(ALONE, "length-limit-too-high", "model_max_length")
def limit_above_positions(folder):
    folder.settings["model_max_length"] = 65


@planted(ALONE, "vocabulary-empty", "model")
def only_special_tokens(folder):
    special = {entry["content"]: n for n, entry in enumerate(folder.file["added_tokens"])}
    folder.file["model"] |= {"vocab": special, "merges": []}
    for entry in folder.file["added_tokens"]:
        entry["id"] = special[entry["content"]]


@planted(AGAINST, "ids-differ", "model", " end")
def last_merge_lost(folder):
    del folder.file["model"]["merges"][-1]


@planted(AGAINST, "ids-differ", "model", "AZ")
def two_ids_swapped(folder):
    folder.vocab["A"], folder.vocab["Z"] = folder.vocab["Z"], folder.vocab["A"]


@planted(AGAINST, "ids-differ", "model", "then")
def merges_in_another_order(folder):
    merges = folder.file["model"]["merges"]
    merges.insert(0, merges.pop(merges.index(["e", "n"])))


@planted(AGAINST, "ids-differ", "normalizer")
def normalizer_added(folder):
    folder.file["normalizer"] = {"type": "NFC"}


@planted(AGAINST, "ids-differ", "pre_tokenizer")
def digits_split_first(folder):
    stages = [{"type": "Digits", "individual_digits": True}, folder.file["pre_tokenizer"]]
    folder.file["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": stages}


@planted(AGAINST, "ids-differ", "added_tokens", f" {END}")
def added_token_swallows_spaces(folder):
    folder.added(END)["lstrip"] = True


@planted(AGAINST, "wrapping-differs", "post_processor", "a", make=folders.wordpiece)
def separator_not_appended(folder):
    folder.file["post_processor"] = None


def assert_found(report, code, stage, text):
    found = [f for f in report.findings if (f.code, f.severity) == (code, "fault")]
    assert stage in [finding.where.field for finding in found], report.findings
    assert all(finding.hint for finding in found)
    sides = [side for f in found for side in (f.expected, f.actual) if isinstance(side, dict)]
    assert text is None or any(side["text"] and side["text"] in text for side in sides), sides


@pytest.mark.parametrize("name", ALONE)
def test_a_folder_that_contradicts_itself(name, tmp_path):
    make, edit, *expected = ALONE[name]
    if IS_COMPILED and edit is fallback_byte_without_token:
        pytest.skip("tokenizers 1 refuses such a file, and names the byte")
    edit(folder := make(tmp_path))
    assert_found(folder.check(), *expected)


@pytest.mark.parametrize("name", AGAINST)
def test_a_coherent_folder_that_differs_from_its_original(name, tmp_path):
    make, edit, *expected = AGAINST[name]
    original = make(tmp_path / "original").save()
    edit(folder := make(tmp_path / "copy"))
    assert folder.check().ok
    assert_found(folder.check(against=original), *expected)


def test_harmless_habits_are_no_faults(tmp_path):
    folder = folders.chat(tmp_path)
    folder.settings |= {"bos_token": OPEN, "eos_token": END, "model_max_length": int(1e30)}
    folder.settings["chat_template"] = TEMPLATE.replace(
        "{{ m.content }}", "{% generation %}{{ m.content | trim }}{% endgeneration %}"
    )
    report = folder.check()
    assert report.ok
    assert {"length-limit-unset", "spare-rows", "special-id-differs"} <= set(codes(report))


def test_pad_as_end_token_is_only_a_note_without_a_chat_template(tmp_path):
    folder = folders.chat(tmp_path)
    folder.settings |= {"pad_token": CLOSE, "chat_template": None}
    report = folder.check()
    assert report.ok
    assert "pad-is-eos" in codes(report)


def test_a_special_token_that_only_the_copy_has_is_a_warning(tmp_path):
    original = folders.chat(tmp_path / "a")
    extended = copy.deepcopy(original)
    extended.path = tmp_path / "b"
    entry = extended.added(PAD) | {"id": len(extended.vocab), "content": "<|tool|>"}
    extended.file["added_tokens"].append(entry)
    report = extended.check(against=original.save())
    assert report.ok
    assert "special-token-added" in codes(report)
    assert "ids-differ" in faults(original.check(against=extended.path))


@pytest.mark.parametrize(
    "template",
    [
        "{{ cycler.__init__.__globals__.os.mkdir(messages[0].PATH) }}",
        "{{ 'x' * 10**10 }}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    ],
)
@pytest.mark.slow
def test_a_template_cannot_reach_python_or_exhaust_the_machine(template, tmp_path):
    folder = folders.chat(tmp_path)
    folder.settings["chat_template"] = template.replace("messages[0].PATH", f"'{tmp_path}/ran'")
    assert "template-broken" in faults(folder.check())
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("kept", "severity"),
    [
        ("true", None),
        ("m.role != 'system'", "fault"),
        ("m.role != 'system' or add_generation_prompt", "warning"),
    ],
)
def test_a_template_that_drops_the_system_message(kept, severity, tmp_path):
    folder = folders.chat(tmp_path)
    folder.settings["chat_template"] = folders.TEMPLATE.replace("messages", f"messages if {kept}")
    found = [f.severity for f in folder.check().findings if f.code == "template-drops-system"]
    assert found == [severity] * bool(severity)


def add_word(folder, word, **flags):
    entry = {"id": len(folder.vocab), "content": word, "special": False, **flags}
    folder.file["added_tokens"].append(folder.file["added_tokens"][0] | entry)


def test_an_added_word_with_capitals_in_an_uncased_tokenizer(tmp_path):
    add_word(folder := folders.wordpiece(tmp_path), "COVID19", normalized=True)
    assert faults(folder.check()) == {}


@pytest.mark.slow
def test_waiving_an_added_word_hides_no_lost_merge(tmp_path):
    waived = 'code = "token-added"'
    base, mine = folders.chat(tmp_path / "base").save(), folders.chat(tmp_path / "mine")
    add_word(mine, "myocarditis")
    assert list(faults(mine.check(against=base))) == ["token-added"]
    waivers = write(tmp_path / "w.toml", f'[[waiver]]\nmodel = "*"\nreason = "Ours."\n{waived}')
    assert mine.check(against=base, waivers=waivers).ok
    mine.file["model"]["merges"].pop()
    assert "ids-differ" in faults(mine.check(against=base, waivers=waivers))


LOOP = "{% for m in messages %}"


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (LOOP, "Tools:{{ '\\n' }}<tools>{{ '\\n' }}</tools>" + LOOP, []),
        ("{{ m.content }}", "{{ m.content }} Put your answer in <answer> tags.", []),
        (LOOP, "Say [DONE] when you are done." + LOOP, []),
        ("<|im_start|>{{", "<start_of_turn>{{", ["template-marker-split"]),
        (
            LOOP,
            "{% for m in messages if m.role != 'system' or messages | length > 2 %}",
            ["template-drops-system"],
        ),
        (
            LOOP,
            "{% for m in (messages[-1:] if add_generation_prompt else messages) %}",
            ["template-drops-text", "template-drops-system"],
        ),
    ],
)
def test_a_templates_prose_and_its_prompts(old, new, expected, tmp_path):
    folder = folders.chat(tmp_path)
    folder.settings["chat_template"] = folders.TEMPLATE.replace(old, new)
    assert [finding.code for finding in folders.alarms(folder.check())] == expected
