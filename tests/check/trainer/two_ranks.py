"""Under torchrun: checks a sound trainer and a faulty one, and trains with and without a check."""

import json
import sys
from pathlib import Path

import torch

import tokenproof
from tests.check.trainer import setups


def make(**settings):
    return setups.trainer(setups.model("gpt2"), setups.rows(28), **settings)


if __name__ == "__main__":
    alone = make()
    alone.train()
    checked = make()
    sound = tokenproof.check_trainer(checked)
    checked.train()
    pairs = zip(alone.model.parameters(), checked.model.parameters(), strict=True)
    result = {
        "is_same": all(torch.equal(*pair) for pair in pairs),
        "sound": sound.to_dict(),
        "means": tokenproof.check_trainer(make(average_tokens_across_devices=False)).to_dict(),
    }
    Path(sys.argv[1], f"{alone.args.process_index}.json").write_text(json.dumps(result))
