"""Under torchrun: take nine steps of a plan, and save with torch.distributed.checkpoint."""

import json
import os
import sys
from itertools import islice
from pathlib import Path

from torch import distributed
from torch.distributed import checkpoint

import tokenproof

plan = Path(sys.argv[1])
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
distributed.init_process_group("gloo")
loader = tokenproof.load(json.loads(plan.read_text()), rank="env", dtype="uint32")
assert {batch.x.size for batch in islice(loader, 9)} == {16}
checkpoint.save({"loader": loader}, checkpoint_id=plan.with_name("saved"))
distributed.destroy_process_group()
