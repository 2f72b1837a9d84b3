"""The streams and events of `torch.npu`. A launch has finished when it returns, so nothing ever waits."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any


class Event:
    """An event that times the emulation, and not a card."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self.record()

    def record(self, stream: Stream | None = None) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, end: Event) -> float:
        return 1000 * (end.seconds - self.seconds)

    def synchronize(self) -> None:
        pass

    def wait(self, stream: Stream | None = None) -> None:
        pass

    def query(self) -> bool:
        return True


class Stream:
    """A stream on which all work is over."""

    device = "npu:0"

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *problem: Any) -> None:
        pass

    @property
    def npu_stream(self) -> Stream:
        """The handle, which a launch takes as it takes the stream."""
        return self

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self) -> None:
        pass

    def wait_stream(self, other: Stream) -> None:
        pass

    def wait_event(self, event: Event) -> None:
        pass

    def query(self) -> bool:
        return True


class CurrentStream:
    """Remembers which stream is the current one."""

    def __init__(self) -> None:
        self.default = Stream()
        self.stream = self.default

    def set(self, stream: Stream | None) -> None:
        self.stream = stream or self.stream

    @contextlib.contextmanager
    def set_within(self, stream: Stream | None) -> Iterator[None]:
        """Make a stream the current one for the length of the block."""
        before = self.stream
        self.set(stream)
        try:
            yield
        finally:
            self.stream = before
