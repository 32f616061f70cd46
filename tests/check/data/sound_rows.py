"""Rows that transformers and TRL make, for every real template. Run it to count the outcomes:

python -m tests.check.data.sound_rows FOLDER_OF_TEMPLATES
"""

import copy
import sys
import tempfile
from collections import Counter
from pathlib import Path

import datasets
import jinja2
import pytest
import transformers

import tokenproof
from tests.prepare.chat.conversations import CASES, stored
from tests.prepare.chat.survey import as_given, model_for, originals

WAYS = {
    "whole": {},
    "packed": {"packing": True, "max_length": 20_000},
    "replies": {"assistant_only_loss": True},
    "completions": {},
    "packed completions": {"packing": True, "max_length": 20_000, "pad_to_multiple_of": 64},
}


def accepted_cases(folder):
    """The cases that `prepare chat` takes, each with its sequences."""
    for record in CASES.values():
        try:
            tokenproof.prepare_chat([record], folder / "out", folder, overwrite=True, workers=1)
        except tokenproof.Error:
            continue
        yield record, stored(folder / "out")


def trainer_for(tokenizer, records, way, folder):
    rows = []
    for record in records:
        messages = as_given(tokenizer, record["messages"])
        if "completions" in way:
            rows.append({"prompt": messages[:-1], "completion": messages[-1:]})
        else:
            rows.append({"messages": messages})
        rows[-1]["tools"] = record.get("tools")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    settings = {"max_length": None, "per_device_train_batch_size": 2} | WAYS[way]
    trl = pytest.importorskip("trl")
    return trl.SFTTrainer(
        transformers.LlamaForCausalLM(config),
        trl.SFTConfig(str(folder / "run"), use_cpu=True, bf16=False, report_to=[], **settings),
        train_dataset=datasets.Dataset.from_list(rows, on_mixed_types="use_json"),
        processing_class=copy.deepcopy(tokenizer),
    )


def sound_data(template, folder):
    """Each kind of sound data for a template, by name."""
    tokenizer, _ = model_for(template, folder)
    cases = list(accepted_cases(folder))
    if not cases:
        return
    records = [record for record, _ in cases]
    ours = (each for _, sequences in cases for each in sequences)
    yield "prepare chat", [{"input_ids": ids, "loss_mask": mask} for ids, mask in ours]
    rows = []
    for record in records:
        messages = as_given(tokenizer, record["messages"])
        ids = tokenizer.apply_chat_template(messages, tools=record.get("tools"), return_dict=False)
        rows.append({"input_ids": ids, "messages": messages, "tools": record.get("tools")})
    yield "transformers", rows
    for way in WAYS:
        try:
            trainer = trainer_for(tokenizer, records, way, folder)
        except (ValueError, RuntimeError, TypeError, jinja2.TemplateError):
            # TRL has no marked copy of this template, or cannot render its own probe with it.
            continue
        yield f"{way}, dataset", trainer.train_dataset
        yield f"{way}, batches", trainer.get_train_dataloader()


def alarms(template, folder):
    """For each kind of sound data, its findings that are no notes."""
    return {
        name: [
            f for f in tokenproof.verify(data, tokenizer=folder).findings if f.severity != "note"
        ]
        for name, data in sound_data(template, folder)
    }


if __name__ == "__main__":
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    outcomes = Counter()
    for path in originals(Path(sys.argv[1])):
        if sys.argv[2:] and path.stem not in sys.argv[2:]:
            continue
        with tempfile.TemporaryDirectory() as scratch:
            found = alarms(path, Path(scratch))
        for name, findings in found.items():
            outcomes[name, *sorted(f"{each.severity} {each.code}" for each in findings)] += 1
            for each in findings if "batches" not in name and "packed" not in name else ():
                print(
                    path.stem, name, each.code, each.message, each.expected, each.actual, sep=" | "
                )
    print(*sorted(outcomes.items()), sep="\n")
