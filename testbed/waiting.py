"""Polling, for conditions on a server that give no event to wait on."""

import time


def eventually(predicate, timeout=10):
    """Return the first true result of `predicate()`, or fail after `timeout` seconds. Blocks its thread."""
    deadline = time.monotonic() + timeout
    pause = 0.002
    while not (result := predicate()):
        if time.monotonic() > deadline:
            raise AssertionError(f"{predicate!r} still gives {result!r} after {timeout} s")
        time.sleep(pause)
        pause = min(pause * 2, 0.05)
    return result
