"""Whether two tokenizer files that differ in their bytes are the same tokenizer."""

from tokenproof.encoders.probes import probe_texts
from tokenproof.encoders.reference import load_reference
from tokenproof.encoders.tokenizer_file import TokenizerFile


def is_same_tokenizer(a: TokenizerFile, b: TokenizerFile) -> bool:
    """Each id stands for the same token, and the probe texts get the same ids."""
    ours, theirs = (load_reference(file, False) for file in (a, b))
    return ours.vocabulary() == theirs.vocabulary() and all(
        ours.ids(text, template=True) == theirs.ids(text, template=True) for text in probe_texts([])
    )
