"""When to try a failing endpoint again, and when its waiters should stop hoping."""

from math import inf
from random import Random

from forebay._core.model import Endpoint, Failure, Outage, Ticket

# The share of its timeout that a request spends riding out an outage, counted from the outage's start.
# Past that the database counts as dead, and requests fail as fast as a probe does.
_PATIENCE = {Failure.REFUSED: 0.0, Failure.SILENT: 0.4, Failure.SERVER_DOWN: 0.4}
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.02, 0.4
_FORGOTTEN_AFTER = 10.0
_PROBE_INTERVAL, _PROBE_BURST = 0.25, 3
_EVICTS_AFTER = 0.75  # a probe that needs somebody's socket is rare, yet recovery is seen within a second


def current(endpoint: Endpoint, now: float) -> Outage | None:
    for outage in (endpoint.history.outage, endpoint.server.outage):
        if outage is not None and now - outage.failed_at < _FORGOTTEN_AFTER:
            return outage
    return None


def record(endpoint: Endpoint, failure: Failure, cause: BaseException, now: float, jitter: Random) -> None:
    server, key = endpoint.server, endpoint.route.endpoint
    outage = current(endpoint, now) or Outage(now, failure, cause)
    whole_server = failure is Failure.SERVER_DOWN
    if failure is Failure.SILENT:
        # One silent database may be locked. Two in a row mean the server or the network.
        whole_server = server.last_silent not in (None, key)
        server.last_silent = key
    if whole_server:
        server.outage, endpoint.history.outage = outage, None
    elif outage is not server.outage:
        endpoint.history.outage = outage
    elif failure is not Failure.SILENT:
        server.outage = None  # it answered
        outage = endpoint.history.outage = Outage(now, failure, cause)
    outage.failure, outage.cause, outage.failed_at = failure, cause, now
    backoff = min(_LONGEST_BACKOFF, _FIRST_BACKOFF * 2 ** min(outage.attempts, 8))
    outage.retry_at = now + backoff * jitter.uniform(0.5, 1.0)
    outage.attempts += 1


def clear(endpoint: Endpoint) -> None:
    endpoint.history.outage = endpoint.server.outage = endpoint.server.last_silent = None


def gives_up_at(ticket: Ticket, outage: Outage) -> float:
    share = _PATIENCE.get(outage.failure)
    if share is None:
        return inf
    return outage.since + share * ticket.timeout if share else outage.since


def may_evict_at(outage: Outage) -> float:
    return outage.failed_at + _EVICTS_AFTER if outage.failure in _PATIENCE else -inf


def allow_probe(outage: Outage, now: float) -> bool:
    """Let a new request try at once, a few times a second, so that recovery is seen without delay."""
    spent_until = max(outage.probes_spent_until, now - _PROBE_BURST * _PROBE_INTERVAL) + _PROBE_INTERVAL
    if spent_until > now:
        return False
    outage.probes_spent_until, outage.retry_at = spent_until, now
    return True
