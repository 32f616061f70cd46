"""Whether two tokenizer files that differ in their bytes are the same tokenizer."""

from tokenproof.encoders.probes import probe_texts
from tokenproof.encoders.reference import Reference
from tokenproof.encoders.tokenizer_file import TokenizerFile


def is_same_tokenizer(a: TokenizerFile, b: TokenizerFile) -> bool:
    """Each id stands for the same token, and the probe texts get the same ids."""
    ours, theirs = Reference(a, parse_special=True), Reference(b, parse_special=True)
    return ours.vocabulary() == theirs.vocabulary() and all(
        ours.ids(text, template=True) == theirs.ids(text, template=True) for text in probe_texts([])
    )
