"""The replies of a real llama-server, with a toy that has learnt a call, a thought and a notice."""

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import tokenproof
from examples.export_gguf import export
from tests.check.server.conftest import faults
from tests.check.server.running import llama_server
from tests.helpers import require_program
from tests.prepare.chat.conversations import chat, model_folder, reply, user

pytestmark = pytest.mark.xdist_group("server")
TIDE = {"name": "tide", "description": "The tide.", "parameters": {"type": "object"}}
CALL = {"type": "function", "function": {"name": "tide", "arguments": {}}}
CALLING = {"tools": [TIDE], "messages": [user("Tide?"), reply("", tool_calls=[CALL])]}
THINKING = {"messages": [user("Six and one?"), reply("Seven.", reasoning_content="Add one.")]}
NOTICE = chat("Notice!", "No no no no boat ### until five.")
CHATS = [CALLING, THINKING, NOTICE]


@pytest.fixture(scope="module")
def toy(modern, tmp_path_factory):
    require_program("llama-server")
    root = tmp_path_factory.mktemp("toy")
    template = (modern / "templates/qwen3.jinja").read_text()
    folder = model_folder(root / "model", template, merges=["q q"])
    size = tokenproof.prepare_chat(CHATS, root / "data", folder).stats["vocabulary_size"]
    rows = list(tokenproof.open_dataset(root / "data")["train"])
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
    ids = {"vocab_size": size, "bos_token_id": 257, "eos_token_id": int(rows[0].ids[-1])}
    model = LlamaForCausalLM(LlamaConfig(num_attention_heads=1, **sizes, **ids))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for _ in range(200):
        for row in rows:
            ids = torch.tensor(row.ids.astype("int64"))[None]
            model(ids, labels=ids.where(torch.tensor(row.mask), -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return folder, export(folder, root / "model.gguf")


def replies(toy, *flags, data=CHATS):
    with llama_server(toy[1], "--threads", 1, *flags) as url:
        return tokenproof.check_server(url, toy[0], data=data, only="replies")


def test_calls_reasoning_and_plain_replies_pass(toy):
    report = replies(toy)
    assert (report.findings, report.stats["compared"]) == ([], {"replies": 3})


@pytest.mark.parametrize(
    ("flags", "record", "words"),
    [
        (["--skip-chat-parsing"], CALLING, "comes back as text"),
        (["--reasoning-format", "none"], THINKING, "inside the content"),
        (["-r", "###"], NOTICE, "ends where the original goes on"),
        (["-n", 20], NOTICE, "cuts the streamed reply"),
        (["--frequency-penalty", 3], NOTICE, "repeats an earlier token"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_what_a_flag_does_to_a_reply(flags, record, words, toy):
    [fault] = faults(replies(toy, *flags, data=[record]))
    assert (fault.code, words in fault.message) == ("reply-differs", True), fault
