"""Character classes as MLPerf's reference has them: Unicode 11, whichever Python is running.

One character classed differently shifts every later random draw, and with it the whole file.
`unicode11.json` comes from tools/make_unicode_table.py.
"""

from functools import cache
from pathlib import Path

import msgspec

Ranges = list[tuple[int, int]]

# What the reference's str.strip() removes from the ends of a line.
STRIPPED = "\t\n\x0b\x0c\r\x1c\x1d\x1e\x1f \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(
    map(chr, range(0x2000, 0x200B))
)
IDEOGRAPHS = [
    (0x3400, 0x4DBF),
    (0x4E00, 0x9FFF),
    (0xF900, 0xFAFF),
    (0x20000, 0x2A6DF),
    (0x2A700, 0x2CEAF),
    (0x2F800, 0x2FA1F),
]


class Characters(msgspec.Struct):
    """Ranges are inclusive. A row of `lower` or `decomposed` is a code and then what it becomes."""

    space: Ranges
    control: Ranges
    punctuation: Ranges
    mark: Ranges
    cased: Ranges
    case_ignorable: Ranges
    lower: list[list[int]]
    decomposed: list[list[int]]
    combining: Ranges

    @property
    def separators(self) -> Ranges:
        return [*self.space, (0x09, 0x0A), (0x0D, 0x0D), (0x2028, 0x2029)]

    @property
    def deleted(self) -> Ranges:
        """Characters that are removed. Separators are not among them."""
        return [*self.control, (0xFFFD, 0xFFFD)]

    @property
    def split_off(self) -> Ranges:
        return [*self.punctuation, (33, 47), (58, 64), (91, 96), (123, 126)]


@cache
def unicode11() -> Characters:
    content = Path(__file__).with_name("unicode11.json").read_bytes()
    return msgspec.json.decode(content, type=Characters)
