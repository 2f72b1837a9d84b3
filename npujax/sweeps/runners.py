"""Where tasks run: on threads of this process, in processes of this machine, or on a Ray cluster."""

from __future__ import annotations

import dataclasses
import importlib.util
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from concurrent.futures.process import BrokenProcessPool
from typing import Any, NamedTuple, Protocol

from npujax.diagnostics import error, optional_module
from npujax.runtime.cache import keep_compilations, trim_now_and_then
from npujax.sweeps.buckets import Bucket
from npujax.sweeps.harness import Harness, Task
from npujax.sweeps.opened_files import Opened, recording_files
from npujax.sweeps.records import Record, refused


@dataclasses.dataclass(frozen=True)
class Done:
    """What comes back from a task."""

    records: list[Record]
    opened: Opened = dataclasses.field(default_factory=dict)


MakeHarness = Callable[[], Harness]  # pickled and sent to each worker, which calls it
Pending = futures.Future[Done]

_MOST_DEATHS = 32  # the sweep stops if more workers than this, plus one for each slot, die in a row
_MOST_THREADS = 8  # more would only wait for Python's lock


class Runner(Protocol):
    """A pool of workers. A *slot* is the number of one worker, which runs one task at a time."""

    slots: int  # the number of workers
    deaths: tuple[type[BaseException], ...]  # what a task raises if its worker has died

    def submit(self, slot: int, task: Task) -> Pending: ...

    def close(self) -> None: ...


class _Attempt(NamedTuple):
    task: Task
    is_last: bool = False  # its one case has already killed a worker


class _Queues:
    """The tasks that wait, by bucket.

    A worker must compile each bucket that it runs, so a slot stays with one bucket for as long as that has
    tasks.
    """

    def __init__(self, tasks: Iterable[Task]) -> None:
        self.waiting: dict[Bucket, deque[_Attempt]] = {}
        for task in tasks:
            self.add(_Attempt(task))
        self._unstarted = deque(self.waiting)
        self._bucket_of: dict[int, Bucket] = {}  # by slot

    def add(self, attempt: _Attempt) -> None:
        self.waiting.setdefault(attempt.task.bucket, deque()).append(attempt)

    def take(self, slot: int) -> _Attempt:
        """Return a task of the slot's last bucket, or else of an unstarted bucket, or the fullest."""
        if self._bucket_of.get(slot) in self.waiting:
            bucket = self._bucket_of[slot]
        elif self._unstarted:
            bucket = self._unstarted.popleft()
        else:
            bucket = max(self.waiting, key=lambda each: len(self.waiting[each]))
        self._bucket_of[slot] = bucket
        attempt = self.waiting[bucket].popleft()
        if not self.waiting[bucket]:
            del self.waiting[bucket]
        return attempt

    def retry(self, task: Task) -> None:
        """Queue a task whose worker died. It is halved, to find the case that is at fault."""
        if len(task.cases) == 1:
            self.add(_Attempt(task, is_last=True))
            return
        middle = len(task.cases) // 2
        for half in (task.cases[:middle], task.cases[middle:]):
            self.add(_Attempt(dataclasses.replace(task, cases=half)))


def run_tasks(runner: Runner, tasks: Iterable[Task], harness: Harness) -> Iterator[Done]:
    """Yield each case's record exactly once. A case that kills its worker twice, run alone, is an error."""
    queues = _Queues(tasks)
    running: dict[Pending, tuple[int, _Attempt]] = {}
    free_slots = list(reversed(range(runner.slots)))
    deaths_in_a_row = 0
    while queues.waiting or running:
        while free_slots and queues.waiting:
            slot = free_slots.pop()
            attempt = queues.take(slot)
            running[runner.submit(slot, attempt.task)] = (slot, attempt)
        for done in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
            slot, (task, is_last) = running.pop(done)
            free_slots.append(slot)
            if not isinstance(done.exception(), runner.deaths):
                deaths_in_a_row = 0
                yield done.result()
                continue
            deaths_in_a_row += 1
            if deaths_in_a_row > _MOST_DEATHS + runner.slots:
                hint = "they may lack memory: try fewer --workers. The sweep can be resumed"
                raise error("limit", f"{deaths_in_a_row} workers died, one after another", help=hint)
            if is_last:
                found = error("internal", "its worker died twice; it may have run out of memory").diagnostics
                yield Done([refused(task.cases[0], harness.batcher.parameters, found)])
            else:
                queues.retry(task)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _on_device(harness: Harness, slot: int, task: Task) -> Done:
    """Run a task on the slot's device."""
    import jax

    opened: Opened = {}
    if task.records_files and harness.reference:
        harness = Harness(harness.batcher, harness.settings, recording_files(harness.reference, opened))
    devices = jax.local_devices()
    with jax.default_device(devices[slot % len(devices)]):
        return Done(harness(task), opened)


def _gpu_count() -> int:
    import jax

    return sum(device.platform != "cpu" for device in jax.local_devices())


class Threads:
    """Runs tasks on threads, for a caller in Python: nothing is pickled, and JAX's settings stay."""

    deaths: tuple[type[BaseException], ...] = ()

    def __init__(self, harness: Harness, workers: int | None) -> None:
        self.slots = workers or _gpu_count() or min(_cores(), _MOST_THREADS)
        self._harness = harness
        self._pool = futures.ThreadPoolExecutor(self.slots)

    def submit(self, slot: int, task: Task) -> Pending:
        return self._pool.submit(_on_device, self._harness, slot, task)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


class Processes:
    """Runs tasks in processes.

    A pool fails all its tasks when one of its processes dies. So each process has a pool to itself, and a
    death loses only the task that it was running.
    """

    deaths: tuple[type[BaseException], ...] = (BrokenProcessPool,)

    def __init__(self, make_harness: MakeHarness, workers: int | None) -> None:
        self._sweep = uuid.uuid4().hex
        self._make_harness = make_harness
        self._pools: dict[int, futures.ProcessPoolExecutor] = {}
        self._workers_end, self._our_end = multiprocessing.Pipe(duplex=False)
        if not workers and importlib.util.find_spec("jax_plugins"):  # then there may be GPUs
            workers = self._pool(0).submit(_gpu_count).result()
        self.slots = workers or _cores()

    def _pool(self, slot: int) -> futures.ProcessPoolExecutor:
        if slot not in self._pools:
            spawn = multiprocessing.get_context("spawn")  # JAX does not survive a fork
            self._pools[slot] = futures.ProcessPoolExecutor(1, spawn, _follow_parent, (self._workers_end,))
        return self._pools[slot]

    def submit(self, slot: int, task: Task) -> Pending:
        try:
            return self._pool(slot).submit(_work, self._sweep, self._make_harness, slot, task)
        except BrokenProcessPool:
            self._pools.pop(slot).shutdown()
            return self.submit(slot, task)

    def close(self) -> None:
        self._our_end.close()
        for pool in self._pools.values():
            pool.shutdown(cancel_futures=True)


def _follow_parent(pipe: Any) -> None:
    """Make a worker end when the sweep closes its end of the pipe, as it also does by being killed."""

    def wait() -> None:
        multiprocessing.connection.wait([pipe])
        sys.stdout.flush()
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # each worker sees every GPU
    threading.Thread(target=wait, daemon=True).start()


class Ray:
    """Runs tasks on a Ray cluster."""

    def __init__(self, make_harness: MakeHarness, address: str, workers: int | None) -> None:
        ray = optional_module("ray", "running on a cluster")
        self._ray = ray
        self._owns_connection = not ray.is_initialized()
        self._sweep = uuid.uuid4().hex
        try:
            if self._owns_connection:
                ray.init(address, logging_level="error")
        except (ConnectionError, ValueError, RuntimeError) as problem:
            raise error("usage", f"cannot join the Ray cluster at {address}: {problem}") from None
        try:
            self._make_harness = ray.put(make_harness)
        except (TypeError, pickle.PicklingError) as problem:
            self.close()
            raise error("usage", f"the kernel or the reference cannot be sent to Ray: {problem}") from None
        resources = ray.cluster_resources()
        gpus = int(resources.get("GPU", 0))
        self.slots = workers or gpus or max(int(resources.get("CPU", 0)), 1)
        self.deaths: tuple[type[BaseException], ...] = (
            ray.exceptions.WorkerCrashedError,
            ray.exceptions.NodeDiedError,
            ray.exceptions.OutOfMemoryError,
        )
        # Ray would end a worker after each task on a GPU, and with it all that it has compiled.
        self._work = ray.remote(num_gpus=min(gpus, 1), max_calls=0, max_retries=0)(_work)

    def submit(self, slot: int, task: Task) -> Pending:
        return self._work.remote(self._sweep, self._make_harness, 0, task).future()

    def close(self) -> None:
        if self._owns_connection:
            self._ray.shutdown()


_harnesses: dict[str, Harness] = {}  # in a worker: the harness of its latest sweep, by the sweep's id


def _work(sweep: str, make_harness: MakeHarness, slot: int, task: Task) -> Done:
    """Run a task in a worker, which makes its harness once for each sweep."""
    if sweep not in _harnesses:
        keep_compilations()
        _harnesses.clear()
        _harnesses[sweep] = make_harness()
    trim_now_and_then()
    return _on_device(_harnesses[sweep], slot, task)
