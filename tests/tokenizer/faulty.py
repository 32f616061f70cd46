"""Engines with planted faults. They live in a module so that workers can import them."""

from dataclasses import dataclass, replace

from tokenproof.tokenizer.gigatoken_engine import Gigatoken

RARE = "\U00010348"


@dataclass(eq=False)
class Faulty:
    """Real gigatoken, except that it reads `wrong` as `instead`, or raises if that is None."""

    wrong: str
    instead: str | None = "?"
    library = "faulty"
    has_own_unicode_tables = True
    doubtful_tokens = ()

    def __call__(self, file, parse_special):
        loaded = replace(self)
        loaded.engine = Gigatoken(file, parse_special)
        return loaded

    def encode_batch(self, texts):
        if self.instead is None and any(self.wrong in text for text in texts):
            raise RuntimeError("planted")
        return self.engine.encode_batch(
            [text.replace(self.wrong, self.instead or "") for text in texts]
        )
