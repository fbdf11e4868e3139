"""Waiting on descriptors, and letting go of inherited ones."""

import os
import select
from collections.abc import Iterable
from contextlib import suppress


def readable(descriptors: Iterable[int], seconds: float) -> list[int]:
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in poller.poll(max(0.0, seconds) * 1000)]


def drain(descriptor: int) -> None:
    with suppress(BlockingIOError):
        os.read(descriptor, 1 << 16)


def blank(descriptors: Iterable[int]) -> None:
    """Point them at nothing. Their owners may still close them, so the numbers must stay taken."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in descriptors:
        with suppress(OSError):
            os.dup2(nothing, descriptor, inheritable=False)
    os.close(nothing)
