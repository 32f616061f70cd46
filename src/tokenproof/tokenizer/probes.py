"""Fixed texts on which tokenizers and engines are known to differ."""

from collections.abc import Iterable

_SPACES = [" ", "  ", "\t", "\n", "\n\n", "\r\n", "\x0b", "\x0c", "\x1c", "\x85", "\xa0", "\u2028"]
_SPACES += ["\u2009", "\u3000", "\u200b", "\u180e", "\ufeff", " \n ", "\t\t", "     "]
_FOLLOWERS = ["word", "7", "'s", "'sync", ".", "é", "中", ""]

_TEXTS = [
    "",
    "a",
    "The lamp in the harbour went out at nine, and nobody noticed until morning.",
    "I'm sure they'll say it's fine; we'd rather you've not.",
    "DON'T, She'S, o'clock, ’tis, rock'n'roll",
    "1 12 123 1234 12345 1234567890123 3.14159 1,000,000 -7e-10 0x1F 2024-02-29 ½ ² Ⅷ ٣٤ ४२ ４２",
    "camelCase PascalCase snake_case SCREAMING_CASE kebab-case HTTPServer2 iOS",
    "Wait , what ? No ! ( really ) “quoted” ‘too’ « guillemets » — dash … ellipsis",
    'def f(x):\n\tif x != {"a": [1, 2]}:\n        return x**2  # why\r\n\r\n}}});\n',
    '<a href="https://example.org/p?q=1&r=%20#top">link</a><br/>&amp; me@example.org',
    "Grüße, Œuvre, naïve, ÅNGSTRÖM, İstanbul ıI, straße ẞ, ǅ, ﬁne ﬂow, ŉ",
    "Tie\u0302\u0301ng Vie\u0323\u0302t, Tiếng Việt, a\u0301\u0323, \u0301alone, e\u0301",
    "ΟΔΥΣΣΕΥΣ Σ σας. Съешь ещё этих булок. Ґанок, їжак",
    "שָׁלוֹם עולם، مَرْحَبًا بالعالم \u200fﷺ ﻻ می\u200cخواهم",
    "नमस्ते दुनिया क़्ष বাংলা தமிழ் สวัสดีครับ ພາສາ မြန်မာ ཀྵ ግዕዝ ქართული",
    "今天天气很好。東京タワー、ひらがな，ｶﾞｷﾞｸﾞ ＡＢＣ！ 𠮷野家 豈",
    "한국어 \u1112\u1161\u11ab\u1100\u1173\u11af ㅎㅏㄴ",
    "😀 👍🏽 👩\u200d👩\u200d👧 🇯🇵 ❤\ufe0f 1\ufe0f\u20e3 𝔘𝕟𝐢 \U000e0041 \U0010ffff \ue000 \u0378",
    "▁ ▁word Ġ Ġword Ċ ##ing ## </w> <0x41> \xad soft\xadhyphen",
    "ends with \ufffd",
    "".join(map(chr, range(256))),
    " ".join(f"a{chr(code)}b {chr(code)}" for code in range(128)),
    *(symbol * length for symbol in "-=.* \n0a" for length in (2, 3, 7, 16, 65)),
    "x" * 99 + " " + "y" * 100 + " " + "z" * 101,
    "pneumono" * 150,
    # Longer than the truncation that files usually store.
    " ".join(f"w{number}" for number in range(700)),
]
_MOST_ADDED_TOKENS = 40


def probe_texts(added_tokens: Iterable[str] = ()) -> list[str]:
    """The fixed probes, and some of a tokenizer's added tokens in several surroundings."""
    spacing = [
        f"{lead}{space}{rest}" for lead in ("", "end") for space in _SPACES for rest in _FOLLOWERS
    ]
    tokens = list(added_tokens)
    half = _MOST_ADDED_TOKENS // 2
    chosen = dict.fromkeys([*tokens[:half], *tokens[-half:], "<|endoftext|>", "</s>", "[SEP]"])
    added = [text for token in chosen for text in (token, f"a{token}b {token} c  {token}{token}\n")]
    return [*_TEXTS, *spacing, *added]
