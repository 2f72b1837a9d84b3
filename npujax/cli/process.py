"""What the command does to its own process, and how it ends when its surroundings fail."""

import atexit
import contextlib
import gc
import io
import os
import sys
from collections.abc import Iterator

from npujax.cli import interrupts
from npujax.cli.reporting import INTERRUPTED, exit_status, print_findings
from npujax.diagnostics import Error, error
from npujax.runtime.cache import keep_compilations


def prepare() -> None:
    if "jax" in sys.modules:  # then this is a caller's process
        return
    keep_compilations()
    interrupts.watch()
    # Imports make a million objects that live to the end. Searching them for cycles took a fifth of a run.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a Chinese path, printed in an ASCII locale


@contextlib.contextmanager
def ending_clearly() -> Iterator[None]:
    """Turn a refusal, an interrupt or a failure of the system into a message and an exit status."""
    try:
        try:
            yield
        finally:
            _flush_results()
    except (KeyboardInterrupt, SystemExit) as end:
        if isinstance(end, SystemExit) and end.code != INTERRUPTED:
            raise
        interrupts.end()
    except BrokenPipeError:  # as after `| head`
        sys.exit(1)
    except (Error, OSError, MemoryError) as problem:
        found = _as_refusal(problem).diagnostics
        print_findings(found)
        sys.exit(exit_status(found))
    except Exception:
        if interrupts.noticed.is_set():  # JAX wraps what a callback raises
            interrupts.end()
        raise


def _flush_results() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python tries again as it exits
        raise


def _as_refusal(problem: Error | OSError | MemoryError) -> Error:
    if isinstance(problem, OSError):
        return error("file", problem.strerror or str(problem), file=problem.filename)
    if isinstance(problem, MemoryError):
        return error("limit", "this machine has run out of memory", help="try smaller shapes")
    return problem
