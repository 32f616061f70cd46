"""Conversations on which templates, tokenizers and servers often disagree. Short ones first."""

from tokenproof.prepare.chat.conversation import Json

_SYSTEM = {"role": "system", "content": "You are a harbour master."}
_SCHEMA = {
    "type": "object",
    "properties": {
        "port": {"type": "string", "description": "Where it leaves from, as Oban or 奥本."}
    },
    "required": ["port"],
}
_TOOL = {"name": "next_ferry", "description": "Gives the next departure.", "parameters": _SCHEMA}
_CALL = {"name": "next_ferry", "arguments": {"port": "Oban"}}
_EXCHANGES_IN_LONG_HISTORY = 14


def _chat(*texts: object) -> list[Json]:
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def _long_history() -> list[Json]:
    texts = []
    for day in range(1, _EXCHANGES_IN_LONG_HISTORY + 1):
        texts.append(f"Which boat leaves on day {day}, and how many passengers can it take?")
        texts.append(f"On day {day} the mail boat leaves, with room for {7 * day} passengers.")
    return _chat(*texts)


PROBES: dict[str, Json] = {
    "no system message": {
        "messages": _chat(
            "Is there a ferry?", "Yes, one leaves from the north pier at noon, if the wind allows."
        )
    },
    "a system message": {"messages": [_SYSTEM, *_chat("Is there a ferry?", "Yes, at noon.")]},
    "spaces at the edges": {
        "messages": _chat("  Is there a ferry? \n", "Yes. \n", " When?", "Now.")
    },
    "digits": {
        "messages": _chat(
            "Steps:\n\n1. Add 1234567 and 3.14159.\n\n2. Take  42 from it.",
            "The sum is 1234570.14159, and 42 less is 1234528.14159.",
        )
    },
    "blank lines": {
        "messages": _chat(
            "Mend this:\n\n\ndef f(x):\r\n\treturn x\n\n    \nIt's broken, I'M SURE.",
            "Try this:\n\ndef f(x):\n    return x\n\nIt uses spaces.",
        )
    },
    "other scripts": {
        "messages": _chat(
            "Grüße! 今天天气很好。Привет, مرحبا, नमस्ते, e\u0301 👍🏽",
            "Hello! That is German, Chinese, Russian, Arabic and Hindi.",
        )
    },
    "several turns": {
        "messages": _chat("Is there a ferry?", "Yes.", "When?", "At noon.", "Thanks.", "Goodbye.")
    },
    "a story": {
        "messages": _chat(
            "Tell me about the first winter of a lighthouse keeper.",
            "The storms began in November, and for nine weeks no boat could land. She counted "
            "her candles, mended the nets, and wrote to nobody.",
        )
    },
    "text parts": {
        "messages": _chat(
            [{"type": "text", "text": text} for text in ("Read this.", "Sum it up.")],
            "It asks for a summary.",
        )
    },
    "reasoning": {
        "messages": [
            {"role": "user", "content": "What is 17 times 3?"},
            {"role": "assistant", "content": "51.", "reasoning_content": "Thirty and twenty-one."},
            {"role": "user", "content": "And twice that?"},
            {"role": "assistant", "content": "102.", "reasoning_content": "Double fifty, add two."},
        ]
    },
    "tools": {
        "messages": [
            {"role": "user", "content": "When is the next ferry from Oban?"},
            {"role": "assistant", "tool_calls": [{"id": "call00001", "function": _CALL}]},
            {"role": "tool", "tool_call_id": "call00001", "content": "21:05"},
            {"role": "assistant", "content": "It leaves at five past nine."},
        ],
        "tools": [_TOOL],
    },
    "a long history": {"messages": [_SYSTEM, *_long_history()]},
}
