"""The replies that a server still owes, in order. They say whose each one is, and when it has finished."""

from collections.abc import Callable
from dataclasses import dataclass

READY, ERROR, PARSED, CLOSED, PARAMETERS, COLUMNS, NO_DATA = b"ZE13tTn"


@dataclass(eq=False, slots=True)
class Reply:
    kind: int
    hidden: bool = False  # the proxy asked for it, so the client must not see it
    arrived: Callable[[bytes], None] | None = None  # gets the body
    skipped: Callable[[], None] | None = None  # the request failed, or an earlier error cancelled it
    instead: bytes = b""  # what the client gets in place of an error that the proxy provoked


AFTER_QUERY = Reply(READY)
AFTER_SYNC = Reply(READY)
AFTER_PARSE = Reply(PARSED)
AFTER_CLOSE = Reply(CLOSED)
AFTER_OWN_PARSE = Reply(PARSED, hidden=True)
AFTER_OWN_CLOSE = Reply(CLOSED, hidden=True)
# Descriptions are told apart only by counting, so each Describe of a statement is listed.
AFTER_DESCRIBE = Reply(PARAMETERS)
COPY_END = Reply(0)  # no reply: where among the requests the client ended a COPY
