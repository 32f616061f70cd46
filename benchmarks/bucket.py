"""One pass over a bucket beside litdata, on the same tokens and the same server.

It needs SeaweedFS's `weed` on PATH, and `pip install litdata`.
"""

import statistics
import subprocess
import sys

from measure import clear, peer, print_table, run
from setting import GPT2, Setting, main, s3_server

import tokenproof

OURS = """
import sys, time, torch
started = time.perf_counter()
import tokenproof
from tokenproof.base.storage.fsspec_store import FsspecStore
read, sizes = FsspecStore.read, []
FsspecStore.read = lambda *arguments: sizes.append(len(data := read(*arguments))) or data
url, rank, world_size = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
loader = tokenproof.load(url, 1024, 32, shuffle="block", epochs=1, rank=rank, world_size=world_size)
opening = sum(sizes)
tokens = sum([torch.from_numpy(each) for each in batch][0].numel() for batch in loader)
print(tokens, time.perf_counter() - started, opening, sum(sizes))
"""


def numbers_from(command: list[object]) -> list[float]:
    printed = subprocess.check_output(list(map(str, command)), text=True)
    return list(map(float, printed.splitlines()[-1].split()))


def one_pass(setting: Setting) -> None:
    ours, theirs = setting.scratch / "ours", setting.scratch / "litdata"
    tokenproof.prepare_tokens(({"text": text} for text in setting.enlarged(4)), ours, GPT2)
    run(peer("litdata_script.py", "write", ours / "train.bin", theirs))
    rows: list[list[object]] = []
    with s3_server(setting) as place:
        our_url, their_url = place.upload(ours, "ours"), place.upload(theirs, "litdata")
        for ranks in (1, 2, 4, 8):
            own, other = [], []
            for _ in range(setting.rounds):
                clear(setting.output)
                own.append(numbers_from([sys.executable, "-c", OURS, our_url, 0, ranks]))
                script = peer("litdata_script.py", "read", their_url, setting.output, 0, ranks)
                other.append(numbers_from(script))
            rates = [statistics.median(n[0] / n[1] for n in runs) / 1e6 for runs in (own, other)]
            tokens, _, opening, fetched = own[0]
            rows.append([ranks, *rates, rates[0] / rates[1], int(opening), fetched / (2 * tokens)])
    header = ["Ranks", "tokenproof", "litdata", "Ratio", "Bytes to open", "Fetched / used"]
    print_table("Million tokens a second on one rank", header, rows)


if __name__ == "__main__":
    main(__doc__, one_pass)
