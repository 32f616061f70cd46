"""Write the character data that MLPerf's BERT reference sees. Run it with Python 3.7:

python3.7 tools/make_unicode_table.py > src/tokenproof/recipes/bert/unicode11.json
"""

import json
import sys
import unicodedata

if unicodedata.unidata_version != "11.0.0":
    sys.exit("This needs Unicode 11.0.0, which Python 3.7 has.")

CHARACTERS = [chr(code) for code in range(sys.maxunicode + 1)]
HANGUL_SYLLABLES = range(0xAC00, 0xD7A4)  # They decompose by rule.


def ranges(test):
    found = []
    for code in (ord(character) for character in CHARACTERS if test(character)):
        if found and found[-1][1] == code - 1:
            found[-1][1] = code
        else:
            found.append([code, code])
    return found


def changes(convert):
    pairs = ((c, convert(c)) for c in CHARACTERS if ord(c) not in HANGUL_SYLLABLES)
    return [[ord(old), *map(ord, new)] for old, new in pairs if new != old]


def in_category(*prefixes):
    return ranges(lambda character: unicodedata.category(character).startswith(prefixes))


def makes_sigma_final(before):
    """Python exposes Cased and Case_Ignorable only through the way it lowers a sigma."""
    return (before + "\u03a3").lower().endswith("\u03c2")


TABLE = {
    "space": in_category("Zs"),
    "control": in_category("Cc", "Cf"),
    "punctuation": in_category("P"),
    "mark": in_category("Mn"),
    "cased": ranges(makes_sigma_final),
    "case_ignorable": ranges(lambda c: makes_sigma_final("A" + c) and not makes_sigma_final(c)),
    "lower": changes(str.lower),
    "decomposed": changes(lambda character: unicodedata.normalize("NFD", character)),
    "combining": [
        [ord(c), unicodedata.combining(c)] for c in CHARACTERS if unicodedata.combining(c)
    ],
}
rows = (f'"{name}":{json.dumps(data, separators=(",", ":"))}' for name, data in TABLE.items())
print("{\n" + ",\n".join(rows) + "\n}")
