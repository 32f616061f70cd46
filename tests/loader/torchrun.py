import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT
from tests.jobs.scale.seaweed import free_ports


def under_torchrun(module, *arguments, check=True, **options):
    """Runs a module on two ranks."""
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}"]
    words = [sys.executable, "-m", "torch.distributed.run", *flags, "-m"]
    # torch's store listens on every interface, so the run gets a network of its own.
    alone = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if subprocess.run([*alone, "true"], capture_output=True).returncode:
        pytest.skip("needs root, ip and unshare")
    return subprocess.run(
        [*alone, *words, module, *arguments],
        cwd=ROOT,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        timeout=240,
        check=check,
        **options,
    )
