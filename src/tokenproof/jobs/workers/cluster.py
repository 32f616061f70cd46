"""The user's Ray cluster. It is joined, and never started."""

import logging
import math
import os
import pickle
import socket
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any, Generic, TypeVar

from tokenproof.base.extras import require
from tokenproof.base.findings import Error, Where
from tokenproof.base.hints import Hint
from tokenproof.base.storage.paths import AnyPath, file_stamps
from tokenproof.base.storage.store import redacted
from tokenproof.base.version import __version__
from tokenproof.base.wording import cause_of
from tokenproof.jobs.workers import cluster_worker
from tokenproof.jobs.workers.pool import WORKER_DIED_HINT

Task = TypeVar("Task")
Result = TypeVar("Result")

_CONNECT_SECONDS = 5
_PREFLIGHT_SECONDS = 40
_RECOUNT_SECONDS, _DRAIN_SECONDS, _POLL_SECONDS = 5, 10, 0.5
_RETRIES = 5
_TASKS_FOR_EACH_SLOT = 3
# Finished results that may wait for an earlier, slower task.
_MOST_WAITING = 10_000
_MOST_IN_GROUP = 64
_PATHS_TRIED = 8
_FORWARDED = ("AWS_", "FSSPEC_", "HF_TOKEN", "HF_ENDPOINT", "SSL_CERT_FILE")
_ADDRESS_HINT = "Set RAY_ADDRESS to the HOST:PORT of a running cluster's head."


@dataclass
class Cluster:
    ray: Any
    was_joined_here: bool

    @classmethod
    def join(cls) -> "Cluster":
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        ray = require("ray", "ray", Hint("{--executor ray}"))
        if ray.is_initialized():
            return cls(ray, False)
        address = os.environ.get("RAY_ADDRESS", "")
        if address in ("", "local"):  # Given either address, Ray would start a cluster.
            raise Error("cluster-unreachable", "No Ray cluster is named.", hint=_ADDRESS_HINT)
        try:
            _knock(address)
            with warnings.catch_warnings(action="ignore"):
                ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False)
        except Exception as error:  # Ray raises many kinds, some of them bare.
            cause = f"The Ray cluster cannot be joined ({redacted(cause_of(error))})."
            hint = f"{_ADDRESS_HINT} Its version and its token must be the same as here."
            raise Error("cluster-unreachable", cause, Where(redacted(address)), hint) from None
        return cls(ray, True)

    def leave(self) -> None:
        if self.was_joined_here:
            self.ray.shutdown()

    @cached_property
    def remote_run(self) -> Any:
        """All pools share it: Ray leases workers by function, so a second one would wait."""
        # By default a worker with a GPU ends after each task, and would load the model again.
        return self.ray.remote(max_retries=_RETRIES, max_calls=0)(cluster_worker.run)

    def count(self, resource: str) -> int:
        return int(self.ray.cluster_resources().get(resource, 0))

    @contextmanager
    def pool(
        self,
        handler: Callable[[Task], Result],
        most: int | None,
        gpu: bool,
        stop: threading.Event | None = None,
    ) -> Iterator["_RayPool[Task, Result]"]:
        pool = _RayPool(self, handler, most, {"num_cpus": 1, "num_gpus": int(gpu)})
        pool.stop = stop or pool.stop
        try:
            yield pool
        except KeyboardInterrupt:
            pool.stop.set()
            raise
        finally:
            pool.drain()

    def consume(
        self, consumer: Callable[[Iterable[Task]], Result], items: Iterable[Task]
    ) -> Result:
        """Run `consumer` in a worker, while this process is still finding its items."""
        # The log and the consumer reserve no core, since they wait for tasks that need one.
        log = self.ray.remote(cluster_worker.ItemLog).options(num_cpus=0).remote()
        nodes = self._nodes_with_cores()
        there = _on_node(nodes[0]["NodeID"], is_required=False) if nodes else {"num_cpus": 1}
        handler: Callable[[Any], Result] = partial(cluster_worker.consume, consumer)
        pool, groups, taken = _RayPool(self, handler, 1, there), _in_groups(items), list[Task]()
        running = pool.submit(log)
        try:
            for group in groups:
                taken += group
                log.add.remote(group)
                if self.ray.wait([running], timeout=0)[0]:  # It ends early only if it fails.
                    break
            log.add.remote([])
            return pool.result(running)
        except cluster_worker.LogLost:
            taken += chain.from_iterable(groups)
            with self.pool(consumer, 1, gpu=False) as again:
                return next(again.map([taken]))
        finally:
            self.ray.kill(log)
            pool.drain()

    def require_visible(self, paths: Sequence[AnyPath]) -> None:
        """Ask each node that has cores whether it runs this release and sees these files."""
        paths = [*paths[: -1 : max(1, len(paths) // _PATHS_TRIED)], *paths[-1:]]
        sizes = [stamp and stamp[0] for stamp in file_stamps(paths)]
        nodes, asked = self._nodes_with_cores(), []
        for node in nodes:
            options = _on_node(node["NodeID"], is_required=True)
            asked.append(_RayPool(self, cluster_worker.look, 1, options).submit(paths))
        deadline = time.monotonic() + _PREFLIGHT_SECONDS
        for node, answer in zip(nodes, asked, strict=True):
            name = f"The node {node['NodeManagerAddress']}"
            try:
                seen, error = self.ray.get(answer, timeout=max(0.1, deadline - time.monotonic()))
            except self.ray.exceptions.RayTaskError as failure:
                raise _not_installed(
                    f"{name} cannot run tokenproof ({cause_of(failure.cause)})."
                ) from None
            except self.ray.exceptions.RayError:
                continue  # A node that is just leaving gets no tasks either.
            if error:
                raise error
            if seen[0] != __version__:
                raise _not_installed(f"{name} has tokenproof {seen[0]}, not {__version__}.")
            for path, size, theirs in zip(paths, sizes, seen[1], strict=True):
                if size != theirs:
                    hint = "Put inputs and output in a bucket, or on a disk that every node mounts."
                    cause = f"{name} does not see this file."
                    raise Error("path-not-shared", cause, Where(str(path)), hint)

    def _nodes_with_cores(self) -> list[dict[str, Any]]:
        return [node for node in self.ray.nodes() if node["Alive"] and "CPU" in node["Resources"]]


def _on_node(node_id: str, is_required: bool) -> dict[str, Any]:
    """The options of a task that runs on this node, without taking one of its cores."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    strategy = NodeAffinitySchedulingStrategy(node_id, soft=not is_required)
    return {"num_cpus": 0, "scheduling_strategy": strategy}


class _RayPool(Generic[Task, Result]):
    """Plain tasks, which Ray runs again when their worker or node is lost."""

    def __init__(
        self,
        cluster: Cluster,
        handler: Callable[[Task], Result],
        most: int | None,
        needs: dict[str, Any],
    ) -> None:
        self._cluster, self._ray = cluster, cluster.ray
        self._most = most
        self.stop = threading.Event()
        self._slot = "GPU" if needs.get("num_gpus") else "CPU"
        # Credentials go through the object store, since Ray logs a runtime environment.
        environment = {key: text for key, text in os.environ.items() if key.startswith(_FORWARDED)}
        environment |= _saved_hub_token()
        self._handler = [self._ray.put((environment, pickle.dumps(handler)))]
        self._run = cluster.remote_run.options(**needs)
        self._running: list[Any] = []

    def submit(self, task: Task) -> Any:
        self._running.append(self._run.remote(self._handler, pickle.dumps(task)))
        return self._running[-1]

    def map(self, tasks: Iterable[Task]) -> Iterator[Result]:
        pending: deque[Any] = deque()
        limit, counted_at = 0, -math.inf
        for task in tasks:
            if time.monotonic() > counted_at + _RECOUNT_SECONDS:  # The cluster may grow or shrink.
                slots = max(1, self._cluster.count(self._slot))
                limit, counted_at = self._most or _TASKS_FOR_EACH_SLOT * slots, time.monotonic()
            pending.append(self.submit(task))
            while len(self._running) >= limit or len(pending) > limit + _MOST_WAITING:
                yield from self._finished(pending)
        while pending:
            yield from self._finished(pending)

    def drain(self) -> None:
        """Tasks that are no longer wanted are left to end: cancelling can crash Ray's driver."""
        if self._running and not self.stop.is_set():
            self._ray.wait(self._running, num_returns=len(self._running), timeout=_DRAIN_SECONDS)

    def _finished(self, pending: deque[Any]) -> Iterator[Result]:
        """Wait a little for any task, and give the results whose turn it is."""
        if self.stop.is_set():
            raise Error("interrupted", "The job has ended.")
        self._running = self._ray.wait(self._running, timeout=_POLL_SECONDS)[1]
        while pending and pending[0] not in self._running:
            yield self.result(pending.popleft())

    def result(self, task: Any) -> Result:
        try:
            result, error = self._ray.get(task)
        except self._ray.exceptions.RayError as failure:
            cause = f"Ray gave up on a task ({type(failure).__name__})."
            raise Error("worker-died", cause, hint=WORKER_DIED_HINT) from None
        if error:
            raise error
        return result  # type: ignore[no-any-return]


def _in_groups(items: Iterable[Task]) -> Iterator[list[Task]]:
    """The items that come within a moment of each other, together."""
    group, due = [], 0.0
    for item in items:
        group.append(item)
        if time.monotonic() >= due or len(group) >= _MOST_IN_GROUP:
            yield group
            group, due = [], time.monotonic() + cluster_worker.PAUSE_SECONDS
    if group:
        yield group


def _saved_hub_token() -> dict[str, str]:
    """The token from `hf auth login`, which other nodes lack. Sent only if the hub is used."""
    hub = sys.modules.get("huggingface_hub")
    token = hub.get_token() if hub else None
    return {"HF_TOKEN": token} if token else {}


def _knock(address: str) -> None:
    """Fail quickly on a dead address, which Ray would retry for many minutes."""
    if address != "auto":
        host, _, port = address.rpartition("://")[2].rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()


def _not_installed(cause: str) -> Error:
    return Error(
        "cluster-unsuited", cause, hint="Install this release of tokenproof on every node."
    )
