"""Telling that this process has not forked, without the system call that `os.getpid` costs.

Linux can hand a child a zeroed copy of a page, even when the fork runs none of Python's hooks.
Where it cannot, the page stays zero and every checkout compares process ids instead.
"""

import mmap
import os
import sys

_MADV_WIPEONFORK = 18

page = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
_generation = 0


def _can_wipe() -> bool:
    try:
        page.madvise(_MADV_WIPEONFORK)
    except OSError:
        return False
    return True


_wipes = sys.platform == "linux" and _can_wipe()


def mark() -> int:
    """A number that `page[0]` holds in this process, and in none of its descendants."""
    global _generation  # noqa: PLW0603
    if not _wipes:
        return -1
    if not page[0]:
        page[0] = _generation = _generation % 255 + 1
    return page[0]


os.register_at_fork(after_in_child=lambda: page.__setitem__(0, 0))
