"""The alphabet in which byte-level vocabularies spell bytes."""

_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]

# Visible Latin-1 bytes stand for themselves; the others take the characters from U+0100 on.
SYMBOLS = [chr(byte if byte in _VISIBLE else 256 + _HIDDEN.index(byte)) for byte in range(256)]
USED_BY_UTF8 = [*range(0xC0), *range(0xC2, 0xF5)]

_BYTES = {ord(symbol): byte for byte, symbol in enumerate(SYMBOLS)}
_ALPHABET = frozenset(SYMBOLS)


def spelt(data: bytes) -> str:
    return data.decode("latin-1").translate(SYMBOLS)


def bytes_of(token: str) -> bytes:
    """A token outside the alphabet, such as an added one, stands for its own text."""
    is_spelt = _ALPHABET.issuperset(token)
    return token.translate(_BYTES).encode("latin-1") if is_spelt else token.encode()


def text_around(data: bytes) -> str | None:
    """A text whose UTF-8 holds these bytes, which may begin and end inside a character."""
    if data.isascii():
        return data.decode()
    for lead in (b"", b"\xc3", b"\xe4", b"\xf0"):
        for filler in (b"", b"\x80", b"\xa0"):
            for missing in range(4 if filler else 1):
                try:
                    return (lead + data + filler * missing).decode()
                except UnicodeDecodeError:
                    continue
    return None
