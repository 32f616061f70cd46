"""`check_trainer` beside one step of the same trainer: its time, its memory and its error."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from itertools import islice

from measure import print_table

SETUPS = {
    "all weights, padded": {},
    "all weights, packed": {"packing": True},
    "all weights, packed, no accumulation": {"packing": True, "gradient_accumulation_steps": 1},
    "LoRA, checkpointing": {"lora": True, "activation_checkpointing": True},
    "LoRA, bfloat16": {"lora": True, "bf16": True, "dtype": "bfloat16"},
}


def make_trainer(model, data, folder, lora=False, dtype="float32", **settings):
    import datasets
    import peft
    import trl

    with open(data) as lines:
        rows = [{"messages": json.loads(line)["messages"]} for line in islice(lines, 64)]
    usual = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_length": 512,
        "max_steps": 1,
        "bf16": False,
        "activation_checkpointing": False,
    }
    quiet = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    # SGD keeps no state, so the step's memory is as low as it can be.
    config = trl.SFTConfig(
        folder, model_init_kwargs={"dtype": dtype}, optim="sgd", **usual | quiet | settings
    )
    adapter = peft.LoraConfig(r=16, target_modules="all-linear") if lora else None
    dataset = datasets.Dataset.from_list(rows)
    return trl.SFTTrainer(model, config, train_dataset=dataset, peft_config=adapter)


def measure(model, data, name, action):
    """In a process of its own, so that the peak is this action's alone."""
    import tokenproof

    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(model, data, folder, **SETUPS[name])
        started = time.perf_counter()
        result = tokenproof.check_trainer(trainer) if action == "check" else trainer.train()
        figures = {
            "seconds": time.perf_counter() - started,
            "peak": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
            "size": trainer.model.get_memory_footprint(),
        }
    if action == "check":
        figures |= {"error": result.stats["error"], "verdict": str(result).splitlines()[0]}
    print(json.dumps(figures))


def row(model, data, name):
    def run(action):
        words = [sys.executable, __file__, model, data, "--one", name, action]
        printed = subprocess.run(words, capture_output=True, text=True, check=True).stdout
        return json.loads(printed.splitlines()[-1])

    step, check = run("step"), run("check")
    more = (check["peak"] - step["peak"]) / step["size"]
    times = step["seconds"], check["seconds"] / step["seconds"]
    return [name, *times, more, f"{check['error']:.1g}", check["verdict"]]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("data", help="JSON Lines of short conversations")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.one:
        measure(given.model, given.data, *given.one)
    else:
        header = ["Setup", "Step, s", "Check / step", "More memory / model", "Error", "Verdict"]
        print_table(given.model, header, [row(given.model, given.data, name) for name in SETUPS])
