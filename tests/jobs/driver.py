"""The real command line, with small chunks so that a small input makes many tasks.

DIE_AT_STEP=N makes it kill itself, without any clean-up, at its Nth change to a file's name.
STOP_AT_RESULT=N makes it stop itself as it assembles its Nth result, so that no test races with it.
"""

import itertools
import os
import signal
import sys

from tokenproof.jobs.workers.tuning import tune_process

if __name__ == "__main__":
    tune_process()
    from tokenproof.cli.main import console
    from tokenproof.inputs import reader
    from tokenproof.jobs import assembling_stage

    reader.CHUNK_BYTES = 10_000
    assembling_stage.LEAST_DROPPED_BYTES = 1_000
    steps, last = itertools.count(), int(os.environ.get("DIE_AT_STEP", "-1"))

    def die_in_time(event, _):
        if event in ("os.rename", "os.remove", "os.rmdir") and next(steps) == last:
            os.kill(os.getpid(), signal.SIGKILL)

    assembled, stop_at = itertools.count(1), int(os.environ.get("STOP_AT_RESULT", "-1"))
    as_saved = assembling_stage.as_saved

    def stop_in_time(*arguments):
        if next(assembled) == stop_at:
            os.kill(os.getpid(), signal.SIGSTOP)
        return as_saved(*arguments)

    assembling_stage.as_saved = stop_in_time
    # A shell starts background jobs with Ctrl-C ignored, and their children inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.addaudithook(die_in_time)
    console()
