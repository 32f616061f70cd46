"""Token files written without tokenproof: by the real tools, or from their source's rules."""

import numpy as np

END = 50_256


def documents(seed, count=400, size=END, end=END):
    """Ids and lengths spread as in real text: low ids and short documents are the commonest."""
    draw = np.random.default_rng(seed)
    lengths = draw.lognormal(4.5, 0.9, count).astype(int) + 9
    closing = [] if end is None else [end]
    return [[*(size ** draw.random(length)).astype(int).tolist(), *closing] for length in lengths]


def flat(docs):
    return [token for document in docs for token in document]


def bare(folder, docs, dtype="<u2", split="train"):
    np.array(flat(docs)).astype(dtype).tofile(path := folder / f"{split}.bin")
    return path


def megatron(folder, docs, dtype=np.uint16, split="train"):
    """Each document is two sequences, as with --split-sentences."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(
        str(path := folder / f"{split}_text_document.bin"), np.dtype(dtype).type
    )
    for document in docs:
        builder.add_document(np.array(document).astype(dtype), [len(document) - 1, 1])
    builder.finalize(str(path.with_suffix(".idx")))
    return path


def llmc(folder, docs, dtype="<u2", split="train"):
    """Two shards, cut inside a document. The delimiter moves to the front."""
    ids = np.array(flat([document[-1], *document[:-1]] for document in docs)).astype(dtype)
    for number, shard in enumerate(np.array_split(ids, 2), 1):
        header = np.zeros(256, "<i4")
        header[:3] = *((20240520, 1) if ids.itemsize == 2 else (20240801, 7)), len(shard)
        (folder / f"web_{split}_{number:06}.bin").write_bytes(header.tobytes() + shard.tobytes())
    return folder / f"web_{split}_*.bin"


def datatrove(folder, docs, dtype="<u2", split="train"):
    from datatrove.pipeline.tokens.tokenizer import TokenizedFile

    for number, part in enumerate((docs[: len(docs) // 2], docs[len(docs) // 2 :])):
        options = {"token_size": np.dtype(dtype).itemsize, "save_final_metadata": True}
        file = TokenizedFile(str(folder), f"{split}_{number}.ds", **options)
        for document in part:
            file.write(np.array(document).astype(dtype).tolist(), None)
        file.close()
    return folder / f"{split}_*.ds"


WRITERS = {"bin": bare, "megatron": megatron, "llmc": llmc, "datatrove": datatrove}
