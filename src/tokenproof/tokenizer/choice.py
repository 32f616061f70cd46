"""Which engine is faster than the reference for a tokenizer, if any."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread

from tokenproof.tokenizer import fastokens_engine, reference
from tokenproof.tokenizer.engine import FastEngine, LoadEngine
from tokenproof.tokenizer.tokenizer_file import TokenizerFile


def fast_engine_for(file: TokenizerFile) -> LoadEngine | None:
    """This is quick, and loads nothing. The engine may still turn the file down as it loads."""
    if file.model_setting("byte_fallback") and file.model_setting("unk_id") is None:
        return load_word_engine
    is_byte_level = any(stage.get("type") == "ByteLevel" for stage in file.stages("pre_tokenizer"))
    if is_byte_level and not (reference.IS_COMPILED or file.maker):
        return fastokens_engine.load_fastokens
    return None


@contextmanager
def loading_fast_engine(file: TokenizerFile | None, parse_special: bool) -> Iterator[None]:
    """Load the fast engine ahead, so that forked workers can share it."""
    load_engine = file and fast_engine_for(file)
    if not (file and load_engine):
        yield
    elif load_engine is load_word_engine:  # It loads in Python, so a thread would gain nothing.
        yield
        load_engine(file, parse_special)
    else:
        loader = Thread(target=load_engine, args=(file, parse_special))
        loader.start()
        try:
            yield
            from tokenproof.tokenizer.disputed_characters import revealing_pair

            revealing_pair(file, load_engine)
        finally:
            loader.join()


def load_word_engine(file: TokenizerFile, parse_special: bool) -> FastEngine | None:
    from tokenproof.tokenizer import word_engine  # It imports Numba, which is slow.

    return word_engine.load(file, parse_special)
