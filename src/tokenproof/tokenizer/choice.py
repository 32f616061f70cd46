"""Which engine is faster than the reference for a tokenizer, if any."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from tokenproof.tokenizer import gigatoken_engine
from tokenproof.tokenizer import json_tokenizer as reference
from tokenproof.tokenizer.engine import FastEngine, LoadEngine
from tokenproof.tokenizer.tokenizer_file import TokenizerFile


def fast_engine_for(file: TokenizerFile) -> LoadEngine | None:
    """This is quick, and loads nothing. The engine may still turn the file down as it loads."""
    if file.model_setting("byte_fallback") and file.model_setting("unk_id") is None:
        return load_word_engine
    if not file.maker and gigatoken_engine.can_run(file):
        return gigatoken_engine.load_gigatoken
    return None


@contextmanager
def loading_ahead(
    file: TokenizerFile | None, parse_special: bool, with_fast_engine: bool
) -> Iterator[None]:
    """Load the tokenizer and its fast engine while the block runs, for forked workers to share."""
    if file is None:
        yield
        return
    load_engine = fast_engine_for(file) if with_fast_engine else None
    # Only tokenizers 1 releases the GIL as it loads. A load that fails raises when it is needed.
    with ThreadPoolExecutor(1) as loader:
        if reference.IS_COMPILED:
            loader.submit(reference.tokenizer_of(file, parse_special).load)
            with suppress(ValueError, TypeError):  # The load names what is wrong with the file.
                _ = file.largest_listed_id
        if load_engine is gigatoken_engine.load_gigatoken:
            load_engine(file, parse_special)
        yield
        if load_engine is load_word_engine:
            load_engine(file, parse_special)
        elif load_engine:
            from tokenproof.tokenizer.disputed_characters import revealing_pair

            revealing_pair(file, load_engine)


def load_word_engine(file: TokenizerFile, parse_special: bool) -> FastEngine | None:
    from tokenproof.tokenizer import word_engine  # It imports Numba, which is slow.

    return word_engine.load(file, parse_special)
