"""The plain reference for BERT's tokenizer. Fast twin: `tokenizer.py`."""

from functools import cache
from itertools import groupby

from tokenproof.prepare.bert.characters import IDEOGRAPHS, STRIPPED, Ranges, unicode11
from tokenproof.prepare.bert.settings import BertSettings
from tokenproof.prepare.bert.vocabulary import is_unused_token

LONGEST_WORD = 200
Document = list[list[int]]


@cache
def _set_of(name: str) -> frozenset[str]:
    ranges: Ranges = IDEOGRAPHS if name == "ideographs" else getattr(unicode11(), name)
    return frozenset(chr(code) for first, last in ranges for code in range(first, last + 1))


@cache
def _mapping(name: str) -> dict[int, str]:
    return {code: "".join(map(chr, codes)) for code, *codes in getattr(unicode11(), name)}


class PlainTokenizer:
    def __init__(self, ids: dict[str, int], settings: BertSettings) -> None:
        self._ids, self._settings = ids, settings
        self._word_ids = cache(self._ids_of_word)
        self._cleaning = {
            **dict.fromkeys(map(ord, _set_of("deleted")), ""),
            **dict.fromkeys(map(ord, _set_of("separators")), " "),
            **{ord(ideograph): f" {ideograph} " for ideograph in _set_of("ideographs")},
        }

    def documents(self, text: str) -> list[Document]:
        """A blank line ends a document. Any other line that gives no tokens is just dropped."""
        documents: list[Document] = [[]]
        for line in text.split("\n"):
            if not line.strip(STRIPPED):
                documents.append([])
            elif ids := self.line_ids(line):
                documents[-1].append(ids)
        return [document for document in documents if document]

    def line_ids(self, line: str) -> list[int]:
        words = line.translate(self._cleaning).split(" ")
        return [token for word in words for token in self._word_ids(word)]

    def _ids_of_word(self, word: str) -> list[int]:
        if self._settings.preserve_unused_tokens and is_unused_token(word) and word in self._ids:
            return [self._ids[word]]
        if self._settings.do_lower_case:
            word = "".join(c for c in _decomposed(_lowered(word)) if c not in _set_of("mark"))
        spaced = "".join(f" {c} " if c in _set_of("split_off") else c for c in word)
        return [token for part in spaced.split(" ") for token in self._word_pieces(part)]

    def _word_pieces(self, word: str) -> list[int]:
        if len(word) > LONGEST_WORD:
            return [self._ids["[UNK]"]]
        pieces: list[int] = []
        while word:
            marker = "##" if pieces else ""
            fits = (n for n in range(len(word), 0, -1) if marker + word[:n] in self._ids)
            if not (length := next(fits, 0)):
                return [self._ids["[UNK]"]]
            pieces.append(self._ids[marker + word[:length]])
            word = word[length:]
        return pieces


def _lowered(word: str) -> str:
    """A capital sigma takes its final form after a cased letter, unless another follows."""
    if "Σ" in word:
        letters = [(n, c) for n, c in enumerate(word) if c not in _set_of("case_ignorable")]
        is_cased = [False, *(c in _set_of("cased") for _, c in letters), False]
        final = {
            n for i, (n, c) in enumerate(letters) if c == "Σ" and is_cased[i] > is_cased[i + 2]
        }
        word = "".join("ς" if n in final else c for n, c in enumerate(word))
    return word.translate(_mapping("lower"))


def _decomposed(word: str) -> str:
    """NFD: decompose, then sort each run of combining characters by class."""
    if word.isascii():
        return word
    word = "".join(map(_jamo, word.translate(_mapping("decomposed"))))

    def combining_class(character: str) -> int:
        return ord(_mapping("combining").get(ord(character), "\0"))

    runs = groupby(word, key=lambda character: combining_class(character) > 0)
    return "".join(character for _, run in runs for character in sorted(run, key=combining_class))


def _jamo(character: str) -> str:
    if not "\uac00" <= character <= "\ud7a3":
        return character
    rest, tail = divmod(ord(character) - 0xAC00, 28)
    lead, vowel = divmod(rest, 21)
    return chr(0x1100 + lead) + chr(0x1161 + vowel) + (chr(0x11A7 + tail) if tail else "")
