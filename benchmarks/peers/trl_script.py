"""Tokenizing as TRL's SFTTrainer does, on all cores. Usage: TOKENIZER MARKED_TEMPLATE OUT INPUT"""

import os
import sys
from pathlib import Path

from datasets import Dataset
from transformers import AutoTokenizer


def tokenize(record, tokenizer):
    made = tokenizer.apply_chat_template(record["messages"], return_assistant_tokens_mask=True)
    return {name: made[name] for name in ("input_ids", "assistant_masks")}


if __name__ == "__main__":
    folder, template, out, source = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = Path(template).read_text()
    Dataset.from_json(source, cache_dir=out).map(
        tokenize,
        fn_kwargs={"tokenizer": tokenizer},
        remove_columns="messages",
        num_proc=os.cpu_count(),
    )
