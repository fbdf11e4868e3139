"""Asking a server how full it is, which tells a pool that is too small from a server that is.

It takes no slot of its own. The question rides on a connect, or on a checkout that is slow anyway.
"""

from __future__ import annotations

from math import inf
from time import monotonic
from typing import TYPE_CHECKING

from forebay._drivers.link import Link
from forebay._observe.report import TOP, ServerUse
from forebay._pool.reporting import server_of
from forebay._tenancy.urls import Address

if TYPE_CHECKING:
    from forebay._pool.engine import Engine

OFTEN, SELDOM = 5.0, 25.0  # seconds between questions to one server: while requests wait, and otherwise
LONGEST = 1.0
_AFTER_A_REFUSAL = 3600.0  # the server may log each one
_AFTER_SILENCE = 60.0  # each unanswered question costs a connection


def claim(engine: Engine, address: Address, every: float, now: float) -> bool:
    """Whether the caller should ask now. If so, nobody else will for a while."""
    asked_at, server = engine.ledger.survey_at, address.login.server
    if now - asked_at.get(server, -inf) < every or address.login.family == "sqlite":
        return False
    if server not in asked_at and len(asked_at) >= TOP:
        for stale in [other for other, at in asked_at.copy().items() if now - at > 2 * SELDOM]:
            asked_at.pop(stale, None)
            engine.ledger.servers.pop(stale, None)
        if len(asked_at) >= TOP:
            return False
    asked_at[server] = now
    return True


async def ask(engine: Engine, link: Link, address: Address, deadline: float) -> None:
    """Raises only if the link has failed. A server may well refuse to say."""
    try:
        use = await link.server_use(deadline)
    except TimeoutError:
        engine.ledger.survey_at[address.login.server] = monotonic() + _AFTER_SILENCE
        raise
    except Exception:
        await link.ping(deadline)
        engine.ledger.survey_at[address.login.server] = monotonic() + _AFTER_A_REFUSAL
        return
    if use is not None:
        engine.ledger.servers[address.login.server] = monotonic(), ServerUse(server_of(address), *use)
