"""What the error numbers of MySQL, MariaDB and their drivers mean."""

import ssl

from forebay._core import Failure

STATEMENT_TIMEOUTS = {1969, 3024}
LOCK_TIMEOUT = 1205
DEADLOCK = 1213
NO_SUCH_DATABASE = {1044, 1049, 1059, 1102, 1300}
MAYBE_DROPPED = {1046, 1049, 1146}  # what a statement gets once its database has gone
NO_SUCH_THREAD = 1094
READ_ONLY = {1290, 1836}
CONNECTION_LOST = {2003, 2006, 2013}
_TOO_MANY_CONNECTIONS = {1040, 1203, 1226}
_SESSION_ENDED = {1053, 1152, 1153, 1158, 1159, 1160, 1161, 1927, 4031}
_DRIVERS_OWN = range(2000, 3000)


def is_answer(code: int) -> bool:
    """Whether the server sent this error, and goes on with the session."""
    return code > 0 and code not in _DRIVERS_OWN and code not in _SESSION_ENDED


def connect_failure(code: int, cause: BaseException | None) -> Failure:
    if code in _TOO_MANY_CONNECTIONS:
        return Failure.SERVER_FULL
    if code in NO_SUCH_DATABASE:
        return Failure.UNKNOWN
    if code not in CONNECTION_LOST and code not in _SESSION_ENDED:
        return Failure.REFUSED
    if isinstance(cause, TimeoutError):
        return Failure.SILENT
    refused = isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError)
    return Failure.REFUSED if refused else Failure.SERVER_DOWN
