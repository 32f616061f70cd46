"""Every real template on every case, judged by transformers. Run it to count the outcomes:

python -m tests.prepare.chat.survey FOLDER_OF_TEMPLATES
"""

import json
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

from transformers import AutoTokenizer

import tokenproof
from tests.helpers import manifest, write
from tests.prepare.chat.conversations import CASES, model_folder, spans, stored

# The templates come without their models' generation_config.json, so these stand in for it.
STOPS = ["<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<turn|>", "<|eot|>"]
STOPS += ["<|END_OF_TURN_TOKEN|>", "<｜end▁of▁sentence｜>", "<|return|>", "<|call|>"]
STOPS += ["<|endoftext|>", "</assistant>", "<end_of_utterance>"]


def model_for(template, folder):
    source = template.read_text()
    stops = [token for token in STOPS if token in source]
    stops += ["<|user|>", "<|observation|>"] * template.name.startswith("glm")
    stops += ["<|tool_response>"] * ("<|tool_response>" in source)
    stops += ["<|content_model_end_sampling|>"] * template.name.startswith("inkling")
    if template.name.startswith("gptoss"):  # There it ends the reasoning, and the reply goes on.
        stops.remove("<|end|>")
    model_folder(folder, " ".join([source, *stops]), "</s>")
    write(folder / "chat_template.jinja", source)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = [tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(stops)]
    write(folder / "generation_config.json", json.dumps({"eos_token_id": ids}))
    return tokenizer, ids


def as_given(tokenizer, messages):
    """A few templates take content only as a list of parts."""
    parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    probe = [{"role": "user", "content": "probe text"}]
    try:
        return (
            messages
            if "probe text" in tokenizer.apply_chat_template(probe, tokenize=False)
            else parts
        )
    except Exception:
        return parts


def assert_obeys_rule(tokenizer, stop_ids, record, sequences, **options):
    """Each reply is trained once, after the ids that transformers gives for its prompt."""
    messages, tools = as_given(tokenizer, record["messages"]), record.get("tools")

    def rendered(count, prompt):
        keywords = {"tools": tools, "add_generation_prompt": prompt, "return_dict": False}
        return tokenizer.apply_chat_template(messages[:count], **keywords, **options)

    trained = [
        (ids[:start], ids[start:end]) for ids, mask in sequences for start, end in spans(mask)
    ]
    places = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
    assert len(trained) == len(places)
    for place, (context, ids) in zip(places, trained, strict=True):
        assert context == rendered(place, True)
        assert [n for n, each in enumerate(ids) if each in stop_ids] == [len(ids) - 1]
        full, ours = rendered(place + 1, False), context + ids
        if full[: len(context)] == context:
            assert (
                ours[:-1] == full[: len(ours) - 1]
                or tokenizer.decode(ours[len(full) : -1]).isspace()
            )
        else:  # A token spans the prompt's end, or the template has rewritten the history.
            assert tokenizer.decode(ids[:-1]).strip() in tokenizer.decode(full)
        message, text = record["messages"][place], tokenizer.decode(ids)
        calls = [call["function"] for call in message.get("tool_calls", [])]
        wanted = [message["content"], message.get("reasoning_content", "")]
        wanted += [word for call in calls for word in (call["name"], *call["arguments"])]
        assert all(each in text for each in wanted)
        before = tokenizer.decode(context)
        assert all(earlier["content"] in before for earlier in record["messages"][:place])


def outcome(record, folder, tokenizer, stop_ids):
    """Its sequences, if any, and "exact", "with an option", or the code of the refusal."""
    options = {}
    while True:
        try:
            keywords = {"template_option": options, "overwrite": True}
            tokenproof.prepare_chat([record], folder / "out", folder, **keywords)
        except tokenproof.Error as error:
            assert not options, "The option that was named does not help."
            assert error.finding.hint and error.finding.where.record == 0
            if not (named := re.search(r"template_option='(\w+)=(\w+)", error.finding.hint)):
                return error.finding.code, None
            options = {named[1]: {"true": True, "false": False}.get(named[2], named[2])}
            continue
        sequences = stored(folder / "out")
        assert_obeys_rule(tokenizer, stop_ids, record, sequences, **options)
        assert options.items() <= manifest(folder / "out")["settings"]["template_option"].items()
        return "with an option" if options else "exact", sequences


def beside_twin(tokenizer, twin, record, sequences):
    """How the mask of TRL's marked copy of the template compares with ours."""
    try:
        theirs = tokenizer.apply_chat_template(
            as_given(tokenizer, record["messages"]),
            tools=record.get("tools"),
            chat_template=twin.read_text(),
            return_assistant_tokens_mask=True,
        )
    except Exception:
        return "the twin refuses"
    (ids, mask), their_ids, their_mask = (
        sequences[-1],
        theirs["input_ids"],
        theirs["assistant_masks"],
    )
    if len(sequences) > 1 or their_ids[: len(ids) - 1] != ids[:-1]:
        return "other text"
    their_mask = [*their_mask, 0][: len(ids)]
    pairs = zip(ids, mask, their_mask, strict=True)
    differing = [(tokenizer.decode([n]), ours) for n, ours, other in pairs if ours != other]
    if not "".join(text for text, _ in differing).strip():
        return "same" if not differing else "same but for white space"
    sides = {
        "only we train" if ours else "only the twin trains" for t, ours in differing if t.strip()
    }
    return (
        f"{' and '.join(sorted(sides))}: {''.join(dict.fromkeys(t for t, _ in differing))[:40]!r}"
    )


def survey(template, folder):
    """For each case, our outcome and the comparison with the twin."""
    tokenizer, stop_ids = model_for(template, folder)
    twin, found = template.with_name(f"{template.stem}_training.jinja"), {}
    for name, record in CASES.items():
        result, sequences = outcome(record, folder, tokenizer, stop_ids)
        has_twin = result == "exact" and twin.exists()
        found[name] = result, beside_twin(tokenizer, twin, record, sequences) if has_twin else None
    return found


def originals(folder):
    return sorted(path for path in folder.glob("*.jinja") if not path.stem.endswith("_training"))


if __name__ == "__main__":
    outcomes, twins = Counter(), Counter()
    for path in originals(Path(sys.argv[1])):
        with tempfile.TemporaryDirectory() as scratch:
            results = survey(path, Path(scratch))
        print(path.stem, list(results.values()), flush=True)
        outcomes.update((name, result) for name, (result, _) in results.items())
        twins.update(twin for _, twin in results.values() if twin)
    print(*sorted(outcomes.items()), *twins.most_common(), sep="\n")
