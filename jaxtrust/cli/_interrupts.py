"""Ctrl-C and exits that take effect at once, even while XLA is compiling.

Python runs signal handlers only between bytecodes of the main thread. But the signal also writes a
byte to a socket straight away, and a thread that waits on the socket can end the process.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator

_SECONDS_TO_STOP = 0.2
_LONGEST_HOLD = 30.0
_held = threading.Lock()
_cleanups: list[Callable[[], None]] = []


def exit_on_interrupt() -> None:
    """From now on, SIGINT and SIGTERM end the process with the shell's usual status."""
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    signal.set_wakeup_fd(sender.detach())
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    threading.Thread(target=_watch, args=(receiver,), daemon=True).start()


def hold_interrupts() -> None:
    """Makes a signal wait until the starting job has set the earlier results aside."""
    _held.acquire()


def release_interrupts() -> None:
    """Ends that wait."""
    if _held.locked():
        _held.release()


def on_interrupt(*cleanups: Callable[[], None]) -> None:
    """Adds quick steps to take before that."""
    _cleanups.extend(cleanups)


@contextlib.contextmanager
def exit_without_stragglers() -> Iterator[None]:
    """Does not let a worker that a time limit left behind, in a long step, delay the exit."""
    try:
        yield
    except SystemExit as stop:
        workers = [each for each in threading.enumerate() if each.name.startswith("jaxtrust_")]
        for worker in workers:
            worker.join(_SECONDS_TO_STOP)
            if worker.is_alive() and isinstance(stop.code, int):
                for stream in (sys.stdout, sys.stderr):
                    with contextlib.suppress(OSError):
                        stream.flush()
                os._exit(stop.code)
        raise


def _watch(receiver: socket.socket) -> None:
    while (number := receiver.recv(1)[0]) not in (signal.SIGINT, signal.SIGTERM):
        pass
    _held.acquire(timeout=_LONGEST_HOLD)
    with contextlib.suppress(Exception):
        for cleanup in _cleanups:
            cleanup()
        print("Interrupted.", file=sys.stderr, flush=True)
    os._exit(128 + number)
