"""Ends the command on Ctrl-C, even inside a compiled loop. Python itself acts only between bytecodes."""

import os
import signal
import socket
import sys
import threading
from typing import Any, NoReturn

from npujax.cli.reporting import INTERRUPTED

_PATIENCE = 2  # seconds

noticed = threading.Event()  # by the main thread, which then unwinds as usual


def watch() -> None:
    """Start a thread that learns of each signal through a socket."""
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:  # as in a background job
        return
    listening, telling = socket.socketpair()
    telling.setblocking(False)
    signal.set_wakeup_fd(telling.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGINT, _notice)
    threading.Thread(target=_end_if_unnoticed, args=(listening, telling), daemon=True).start()


def _notice(*_: Any) -> NoReturn:
    noticed.set()
    raise KeyboardInterrupt


def _end_if_unnoticed(listening: socket.socket, telling: socket.socket) -> None:
    """Exit if the main thread does not react. That is safe, since files are put in place in one step."""
    with listening, telling:
        while True:
            is_ours = listening.recv(1)[0] == signal.SIGINT and signal.getsignal(signal.SIGINT) is _notice
            if is_ours and not noticed.wait(_PATIENCE):
                sys.stdout.flush()
                if sys.stderr.isatty():
                    print("\x1b[?25h", file=sys.stderr)  # a progress line has hidden the cursor
                _say_so()
                os._exit(INTERRUPTED)


def _say_so() -> None:
    print("interrupted; files that were already there are whole", file=sys.stderr, flush=True)


def end() -> NoReturn:
    _say_so()
    if noticed.is_set():  # at a normal exit, JAX waits for what it is still computing, or aborts
        sys.stdout.flush()
        os._exit(INTERRUPTED)
    sys.exit(INTERRUPTED)
