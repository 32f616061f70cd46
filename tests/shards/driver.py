"""The real command line, with small blocks so that a small input makes many pieces.

DIE_AT_STEP=N makes it kill itself, without any clean-up, at its Nth change to a file's name.
"""

import itertools
import os
import signal
import sys

from tokenproof.shards.tuning import tune_process

if __name__ == "__main__":
    tune_process()
    from tokenproof.cli.main import console
    from tokenproof.records import corpus

    corpus.BLOCK_BYTES = 10_000
    steps, last = itertools.count(), int(os.environ.get("DIE_AT_STEP", "-1"))

    def die_in_time(event, _):
        if event in ("os.rename", "os.remove", "os.rmdir") and next(steps) == last:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(die_in_time)
    console()
