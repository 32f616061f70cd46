"""Ray's tests are in `beside_ray.py`. They run in a namespace that reaches only loopback."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from tests.helpers import ROOT, STORIES, refusal
from tests.jobs.scale.seaweed import free_ports

PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def can_isolate():
    if os.geteuid() != 0 or not all(
        shutil.which(name, path=PATH) for name in ("ip", "unshare", "ray")
    ):
        return False
    return subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode == 0


@pytest.mark.slow
def test_on_a_cluster_of_two_nodes(tmp_path):
    if not can_isolate():
        pytest.skip("tools/with-ray needs root, ray, ip and unshare, to keep Ray on loopback")
    tests = ["-m", "pytest", "-q", "-x", f"--basetemp={tmp_path}", "tests/jobs/scale/beside_ray.py"]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")} | {
        "PATH": PATH
    }
    words = [ROOT / "tools" / "with-ray", sys.executable, *tests]
    result = subprocess.run(
        words, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]


@pytest.mark.parametrize("address", ["", "local", "127.0.0.1:{}", "nonsense"])
def test_a_cluster_is_never_started(address, monkeypatch, out):
    ray = pytest.importorskip("ray")
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was called"))
    monkeypatch.setenv("RAY_ADDRESS", address.format(*free_ports(1)))
    assert refusal(STORIES, out, executor="ray").code == "cluster-unreachable"
    assert not out.exists()


class TaskFailed(Exception):
    cause = ModuleNotFoundError("No module named 'tokenproof'")


@pytest.mark.parametrize(
    ("answer", "cause"),
    [((("0.0.1", []), None), "has tokenproof 0.0.1"), (TaskFailed, "cannot run tokenproof")],
)
def test_a_node_without_this_release(answer, cause, monkeypatch, out):
    ray = mock.MagicMock()
    for name in ("ray", "ray.util.scheduling_strategies"):
        monkeypatch.setitem(sys.modules, name, ray)
    node = {"Alive": True, "Resources": {"CPU": 1}, "NodeID": "1", "NodeManagerAddress": "second"}
    ray.nodes.return_value, ray.get.side_effect = [node], [answer]
    ray.exceptions.RayTaskError = TaskFailed
    finding = refusal(STORIES, out, executor="ray")
    assert finding.code == "cluster-unsuited"
    assert f"The node second {cause}" in finding.message
