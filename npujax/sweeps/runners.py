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
from typing import Any, Protocol

from npujax.diagnostics import error, optional_module
from npujax.runtime.cache import keep_compilations, trim_now_and_then
from npujax.runtime.graphs.buckets import Bucket
from npujax.sweeps.engine import Engine, Task
from npujax.sweeps.opened_files import Opened, noting_files
from npujax.sweeps.records import Record, refused


@dataclasses.dataclass(frozen=True)
class Done:
    """What comes back from a task."""

    records: list[Record]
    opened: Opened = dataclasses.field(default_factory=dict)


Opener = Callable[[], Engine]  # it is pickled, and makes a worker's own engine
Pending = futures.Future[Done]

_MOST_DEATHS = 32  # with no task done in between, beyond one for each worker
_MOST_THREADS = 8  # more would only wait for Python's lock


class Runner(Protocol):
    slots: int  # so many tasks are under way at once
    deaths: tuple[type[BaseException], ...]  # what a task raises if its worker has died

    def submit(self, slot: int, task: Task) -> Pending: ...

    def close(self) -> None: ...


def run_tasks(runner: Runner, tasks: Iterable[Task], engine: Engine) -> Iterator[Done]:
    """Yield each case's record exactly once. A case that kills its worker twice, run alone, is an error."""
    queues: dict[Bucket, deque[tuple[Task, int]]] = {}
    for task in tasks:
        queues.setdefault(task.bucket, deque()).append((task, 0))
    running: dict[Pending, tuple[int, Task, int]] = {}
    free, last, unstarted = list(reversed(range(runner.slots))), dict[int, Bucket](), deque(queues)
    deaths_in_a_row = 0
    while queues or running:
        while free and queues:
            # A slot stays with the bucket that it has compiled, and then takes one that no other has.
            if (bucket := last.get(slot := free.pop())) not in queues:
                bucket = unstarted.popleft() if unstarted else max(queues, key=lambda each: len(queues[each]))
            assert bucket is not None
            last[slot], (task, deaths) = bucket, queues[bucket].popleft()
            running[runner.submit(slot, task)] = slot, task, deaths
            if not queues[bucket]:
                del queues[bucket]
        for done in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
            slot, task, deaths = running.pop(done)
            free.append(slot)
            deaths_in_a_row = (deaths_in_a_row + 1) * isinstance(done.exception(), runner.deaths)
            if not deaths_in_a_row:
                yield done.result()
            elif deaths_in_a_row > _MOST_DEATHS + runner.slots:
                hint = "they may lack memory: try fewer --workers. The sweep can be resumed"
                raise error("limit", f"{deaths_in_a_row} workers died, one after another", help=hint)
            elif len(task.cases) == 1 and deaths:
                found = error("internal", "its worker died twice; it may have run out of memory").diagnostics
                yield Done([refused(task.cases[0], engine.subject.parameters, found)])
            else:
                middle = len(task.cases) // 2
                halves = filter(None, (task.cases[:middle], task.cases[middle:]))
                again = ((dataclasses.replace(task, cases=half), int(not middle)) for half in halves)
                queues.setdefault(task.bucket, deque()).extend(again)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _on_device(engine: Engine, slot: int, task: Task) -> Done:
    import jax

    opened: Opened = {}
    if task.notes_files and engine.reference:
        engine = Engine(engine.subject, engine.settings, noting_files(engine.reference, opened))
    devices = jax.local_devices()
    with jax.default_device(devices[slot % len(devices)]):
        return Done(engine(task), opened)


def _gpu_count() -> int:
    import jax

    return sum(device.platform != "cpu" for device in jax.local_devices())


class Threads:
    """For a caller in Python: nothing is pickled, and JAX's configuration stays as it is."""

    deaths: tuple[type[BaseException], ...] = ()

    def __init__(self, engine: Engine, workers: int | None) -> None:
        self.slots = workers or _gpu_count() or min(_cores(), _MOST_THREADS)
        self._engine, self._pool = engine, futures.ThreadPoolExecutor(self.slots)

    def submit(self, slot: int, task: Task) -> Pending:
        return self._pool.submit(_on_device, self._engine, slot, task)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


class Processes:
    """A pool for each worker, so that the death of one costs no other's work, and names its task."""

    deaths: tuple[type[BaseException], ...] = (BrokenProcessPool,)

    def __init__(self, opener: Opener, workers: int | None) -> None:
        self._job = uuid.uuid4().hex, opener
        self._pools: dict[int, futures.ProcessPoolExecutor] = {}
        self._alive, self._holder = multiprocessing.Pipe(duplex=False)
        may_have_gpus = not workers and importlib.util.find_spec("jax_plugins")
        self.slots = workers or (may_have_gpus and self._pool(0).submit(_gpu_count).result()) or _cores()

    def _pool(self, slot: int) -> futures.ProcessPoolExecutor:
        if slot not in self._pools:
            spawn = multiprocessing.get_context("spawn")  # JAX does not survive a fork
            self._pools[slot] = futures.ProcessPoolExecutor(1, spawn, _follow_parent, (self._alive,))
        return self._pools[slot]

    def submit(self, slot: int, task: Task) -> Pending:
        try:
            return self._pool(slot).submit(_work, *self._job, slot, task)
        except BrokenProcessPool:
            self._pools.pop(slot).shutdown()
            return self.submit(slot, task)

    def close(self) -> None:
        self._holder.close()
        for pool in self._pools.values():
            pool.shutdown(cancel_futures=True)


def _follow_parent(alive: Any) -> None:
    """A worker ends when the sweep closes its end of the pipe, as it also does by being killed."""

    def wait() -> None:
        multiprocessing.connection.wait([alive])
        sys.stdout.flush()
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # each worker sees every GPU
    threading.Thread(target=wait, daemon=True).start()


class Ray:
    def __init__(self, opener: Opener, address: str, workers: int | None) -> None:
        ray = optional_module("ray", "running on a cluster")
        self._ray, self._is_ours = ray, not ray.is_initialized()
        try:
            if self._is_ours:
                ray.init(address, logging_level="error")
        except (ConnectionError, ValueError, RuntimeError) as problem:
            raise error("usage", f"cannot join the Ray cluster at {address}: {problem}") from None
        try:
            self._job = uuid.uuid4().hex, ray.put(opener)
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
        return self._work.remote(*self._job, 0, task).future()

    def close(self) -> None:
        if self._is_ours:
            self._ray.shutdown()


_engines: dict[str, Engine] = {}  # of a worker: that of the sweep which it last served


def _work(sweep: str, opener: Opener, slot: int, task: Task) -> Done:
    if sweep not in _engines:
        keep_compilations()
        _engines.clear()
        _engines[sweep] = opener()
    trim_now_and_then()
    return _on_device(_engines[sweep], slot, task)
