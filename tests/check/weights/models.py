"""Tiny models and trained adapters, as transformers and PEFT save them."""

import json
import warnings

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

import tokenproof

SIZES = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_hidden_layers": 3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
# The K formats need rows of a multiple of 256 weights.
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_hidden_layers": 4}


def save_base(folder, kind="llama", head=transformers.AutoModelForCausalLM, **changes):
    """In bfloat16, as most are published. Norms and biases are not left at their constants."""
    torch.manual_seed(0)
    model = head.from_config(transformers.AutoConfig.for_model(kind, **SIZES | changes))
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


def load(folder, dtype=torch.float32, head=transformers.AutoModelForCausalLM):
    return head.from_pretrained(folder, dtype=dtype)


def train(model, rate, steps=4):
    optimizer = torch.optim.AdamW(filter(lambda p: p.requires_grad, model.parameters()), rate)
    for _ in range(steps):
        ids = torch.randint(model.get_input_embeddings().weight.shape[0], (4, 24))
        logits = model(input_ids=ids).logits
        (logits.float().log_softmax(-1) * torch.rand_like(logits)).mean().neg().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def save_adapter(folder, base, rate=3e-3, steps=4, **options):
    """`base` is a folder or a model."""
    torch.manual_seed(1)
    model = base if isinstance(base, torch.nn.Module) else load(base)
    usual = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    with warnings.catch_warnings(action="ignore"):
        tuned = peft.get_peft_model(model, peft.LoraConfig(**usual | options))
        train(tuned, rate, steps).save_pretrained(folder)
    return tuned


def save_merged(folder, adapter, dtype=torch.float32, scale=lambda name: 1, base=None):
    """`scale` multiplies the update of each module."""
    base = base or load(settings(adapter / "adapter_config.json")["base_model_name_or_path"], dtype)
    with warnings.catch_warnings(action="ignore"):
        tuned = peft.PeftModel.from_pretrained(base, adapter)
        for name, module in tuned.named_modules():
            if isinstance(module, peft.tuners.lora.LoraLayer):
                module.scaling["default"] *= scale(name)
        tuned.merge_and_unload().save_pretrained(folder)
    return folder


def settings(path, **changes):
    read = json.loads(path.read_text()) | changes
    path.write_text(json.dumps(read))
    return read


def rewrite(path, change):
    """`change` gets the tensors of a safetensors file, and changes them in place."""
    tensors = {name: each.clone() for name, each in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, {"format": "pt"})


def faults(report):
    return [finding for finding in report.findings if finding.severity == "fault"]


def only_fault(result, against, **options):
    report = tokenproof.check_weights(result, against, **options)
    assert len(faults(report)) == 1, str(report)
    return faults(report)[0]


def passed(result, against, **options):
    report = tokenproof.check_weights(result, against, **options)
    assert [each for each in report.findings if each.severity != "note"] == [], str(report)
    return report.stats
