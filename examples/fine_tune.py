"""Fine-tune SmolLM2-135M-Instruct for a few steps on a CPU, and let it give a reply.

pip install ".[torch,tokenizer]"
python examples/fine_tune.py
"""

import argparse
from itertools import islice
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tokenproof

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROW_LENGTH = 192
PLACES = ["Oban", "Mull", "Iona", "Skye", "Arran", "Barra", "Lewis", "Tiree"]


def question(place):
    return {"role": "user", "content": f"When is the next ferry to {place}?"}


def conversations():
    for place in PLACES:
        reply = {"role": "assistant", "content": f"Ahoy! The ferry to {place} sails at nine."}
        yield {"messages": [question(place), reply]}


def train(model, data, steps):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    batches = tokenproof.load(data, seq_len=ROW_LENGTH, batch_size=1)
    for step, batch in enumerate(islice(batches, steps)):
        loss = model(**batch.model_inputs()).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}")


def ask(model, place):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer.apply_chat_template(
        [question(place)], add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    ids = model.generate(**prompt, max_new_tokens=40, do_sample=False)[0]
    print(tokenizer.decode(ids[prompt["input_ids"].shape[1] :]))
    has_stopped = ids[-1] == tokenizer.eos_token_id
    print("The reply stopped by itself." if has_stopped else "The reply ran into the limit.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("fine-tune"))
    parser.add_argument("--steps", type=int, default=8)
    arguments = parser.parse_args()
    data = arguments.out / "data"
    tokenproof.prepare_chat(conversations(), data, MODEL, pack=True, max_length=ROW_LENGTH)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    train(model, data, arguments.steps)
    ask(model, "Islay")
