"""No false alarm on what transformers and TRL make, and a word on what is trained."""

import copy

import datasets
import pytest
import torch
import transformers

import tokenproof
from tests.check.data.containers import labelled
from tests.check.data.sound_rows import alarms
from tests.check.data.test_containers import row_of
from tests.check.data.test_edits import TEMPLATES
from tests.helpers import codes, jsonl, manifest, prose, slow_except, write
from tests.prepare.chat.conversations import CHATML, chat, many, model_folder, reply, user
from tests.prepare.chat.survey import originals
from tokenproof import testing
from tokenproof.dataset import memory

trl = pytest.importorskip("trl")

# Where TRL's own mask breaks the rule, as TRL warns: it trains a user's turn, or not a marker that
# the model must write.
TRUE_FAULTS = {
    ("lfm2_2_5_v4", "completions"): "prompt-trained",
    ("lfm2_2_5_vl_v2", "completions"): "prompt-trained",
    ("diffusion_gemma", "replies"): "mask-starts-late",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_folder(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def tokenizer(model):
    return transformers.AutoTokenizer.from_pretrained(model)


@pytest.mark.parametrize("name", slow_except([path.stem for path in originals(TEMPLATES)], "qwen3"))
def test_every_real_template(name, tmp_path):
    for kind, findings in alarms(TEMPLATES / f"{name}.jinja", tmp_path).items():
        way = kind.removeprefix("packed ").partition(",")[0]
        expected = [TRUE_FAULTS[name, way]] if (name, way) in TRUE_FAULTS else []
        assert [each.code for each in findings if each.severity == "fault"] == expected, kind
        # GLM's templates put no stop token after the last reply.
        assert name.startswith("glm") or len(findings) == len(expected), kind


TWO = (
    "<s><|im_start|>user\nA<|im_end|>\n<|im_start|>assistant\n{}\n"
    "<|im_start|>user\nC<|im_end|>\n<|im_start|>assistant\n{}\n"
)


@pytest.mark.parametrize(
    ("text", "trained", "said"),
    [
        (TWO.format("⟦B<|im_end|>⟧", "⟦D<|im_end|>⟧"), "every reply", []),
        (TWO.format("B<|im_end|>", "⟦D<|im_end|>⟧"), "the last replies", ["note"]),
        (TWO.format("⟦B<|im_end|>⟧", "D<|im_end|>"), "some replies", ["warning"]),
        ("⟦" + TWO.format("B<|im_end|>", "D<|im_end|>"), "whole conversations", ["note"]),
    ],
)
def test_the_report_says_what_is_trained(text, trained, said, model):
    report = tokenproof.verify([labelled(*row_of(text, model))], tokenizer=model)
    assert (report.stats["trained"], [f.severity for f in report.findings]) == ({trained: 1}, said)
    assert trained in report.as_text()


def test_whole_conversations_are_a_fault_where_the_data_says_otherwise(model):
    ids, mask = row_of(TWO.format("⟦B<|im_end|>⟧", "⟦D<|im_end|>⟧"), model)
    whole = {"input_ids": ids, "labels": ids}
    for rows in ([whole | {"assistant_masks": mask}], [whole, labelled(ids, mask)]):
        assert codes(tokenproof.verify(rows, tokenizer=model)) == ["prompt-trained"]


def test_chat_rows_do_not_pass_without_a_tokenizer_unless_the_checks_are_named(model):
    rows = [labelled(*row_of(TWO.format("⟦B<|im_end|>⟧", "⟦D<|im_end|>⟧"), model))]
    with pytest.raises(AssertionError, match="not compared with a chat template"):
        testing.assert_sound_dataset(rows)
    testing.assert_sound_dataset(rows, model)
    assert codes(tokenproof.verify(rows, only="labels")) == []


def test_the_same_text_in_other_ids_than_a_server_sends(tmp_path):
    template = CHATML.replace("\n{{ m.c", "\n\n{{ m.c").replace("assistant\n", "assistant\n\n")
    model = model_folder(tmp_path, template)
    text = "<s><|im_start|>user\n\nA<|im_end|>\n<|im_start|>assistant\n\n⟦B<|im_end|>⟧"
    for own, expected in ((text, []), (text.replace("\n\n", "\n⟦⟧\n"), ["ids-differ"])):
        assert (
            codes(tokenproof.verify([labelled(*row_of(own, model))], tokenizer=model)) == expected
        )


def rendered(tokenizer, record):
    return {"input_ids": tokenizer.apply_chat_template(record["messages"], return_dict=False)}


@pytest.mark.parametrize(
    "source",
    [
        chat("Is it far?", "Yes."),
        chat("\nIs it far?", "No."),
        chat("Is it far?", "No.", "Sure?", "Yes."),
        {
            "messages": [
                {"role": "system", "content": "Be brief."},
                user("Is it far?"),
                reply("No."),
            ]
        },
    ],
)
@pytest.mark.parametrize("holder", [list, datasets.Dataset.from_list])
def test_a_row_is_compared_with_its_own_messages(source, holder, tokenizer):
    record = chat("Is it far?", "No.")
    row = rendered(tokenizer, record)
    report = tokenproof.verify(holder([row | record]), tokenizer=tokenizer)
    assert (report.ok, report.stats["compared_with_messages"]) == (True, 1)
    [fault, _] = tokenproof.verify(
        holder([row | record, row | source]), tokenizer=tokenizer
    ).findings[::-1]
    assert (fault.code, fault.where.record) == ("ids-differ", 1)


def test_the_pairs_of_dpo_trainer(tokenizer, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    network = transformers.LlamaForCausalLM(config)
    pairs = [
        {
            "prompt": [user(f"Is {n} odd?")],
            "chosen": [reply("Yes." * n)],
            "rejected": [reply("No.")],
        }
        for n in (1, 3, 5)
    ]
    trainer = trl.DPOTrainer(
        network,
        copy.deepcopy(network),
        trl.DPOConfig(str(tmp_path), use_cpu=True, bf16=False, report_to=[]),
        train_dataset=datasets.Dataset.from_list(pairs),
        processing_class=tokenizer,
    )
    trainer.train_dataset.to_parquet(tmp_path / "pairs.parquet")
    for data in (trainer.train_dataset, tmp_path / "pairs.parquet", trainer.get_train_dataloader()):
        report = tokenproof.verify(data, tokenizer=tokenizer)
        assert (codes(report), report.stats["replies"]) == ([], 6)
    rows = trainer.train_dataset.to_list()
    rows[0]["rejected_ids"] = rows[0]["chosen_ids"]
    rows[1]["rejected_ids"] += [tokenizer.eos_token_id]
    found = tokenproof.verify(rows, tokenizer=tokenizer).findings
    assert [(f.code, f.where.record) for f in found] == [
        ("documents-repeated", 0),
        ("format-differs", 1),
    ]


@pytest.mark.parametrize("pack", [False, True])
def test_our_own_loader_passes_and_stays_where_it_was(pack, model, out):
    tokenproof.prepare_chat(many(40), out, model, pack=pack, max_length=300, workers=1)
    longest = manifest(out)["contents"]["splits"]["train"]["longest_row"]
    loader = tokenproof.load(out, seq_len=longest - 1, batch_size=1, epochs=1)
    state = loader.state_dict()
    report = tokenproof.verify(loader, tokenizer=model)
    assert (codes(report), report.stats["replies"], loader.state_dict()) == ([], 79, state)
    assert codes(tokenproof.verify((each.model_inputs() for each in loader), tokenizer=model)) == []


@pytest.mark.parametrize("boundaries", [False, True])
def test_an_endless_stream_of_samples_is_read_up_to_a_limit(boundaries, bpe, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "MOST_ROWS", 100)
    tokenproof.prepare_tokens(
        write(tmp_path / "a.jsonl", jsonl(prose(0, 300))), tmp_path / "d", bpe
    )
    loader = tokenproof.load(tmp_path / "d", seq_len=64, batch_size=8, boundaries=boundaries)
    report = tokenproof.verify(loader, tokenizer=bpe)
    assert (codes(report), report.stats["records"], report.stats["is_excerpt"]) == ([], 100, True)
    twice_shifted = ((batch.x[:, :-1], batch.y[:, 1:]) for batch in loader)
    assert "labels-shifted" in codes(tokenproof.verify(twice_shifted, tokenizer=bpe))


def test_a_square_attention_mask_shows_the_sequences(model):
    ids, mask = row_of(TWO.format("⟦B<|im_end|>⟧", "⟦D<|im_end|>⟧"), model)
    batch = {name: torch.tensor([each]) for name, each in labelled(ids * 2, mask * 2).items()}
    assert codes(tokenproof.verify([batch], tokenizer=model)) == ["format-differs"]
    sees = torch.block_diag(*[torch.ones(len(ids), len(ids)).tril()] * 2)[None, None]
    for square in (sees.bool(), (1 - sees).bfloat16() * -1e9):
        assert codes(tokenproof.verify([batch | {"attention_mask": square}], tokenizer=model)) == []


def test_reading_a_data_loader_leaves_its_order_as_it_was(tokenizer):
    rows = [rendered(tokenizer, chat("Why?", f"For {n}.")) for n in range(8)]
    loader = torch.utils.data.DataLoader(
        rows, 2, True, collate_fn=transformers.default_data_collator
    )
    state = torch.get_rng_state()
    assert tokenproof.verify(loader, tokenizer=tokenizer).ok
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("data", [[chat("a", "b")], [], 7])
def test_what_holds_no_ids_does_not_pass(data, model):
    with pytest.raises(tokenproof.Error):
        tokenproof.verify(data, tokenizer=model).raise_if_failed()
