"""How a server connection passes from one client to the next without taking state along.

A client's settings are put in place before its first message. After a transaction that may have left state,
the server is asked what it holds: settings go with the client, and what cannot move pins it.
"""

from __future__ import annotations

from functools import partial
from itertools import count
from math import inf
from time import monotonic
from typing import TYPE_CHECKING

from forebay._proxy import state, wire
from forebay._proxy.routines import SURVEY, Routines
from forebay._proxy.server import IDLE, Server
from forebay._proxy.state import Audit, Rows, Settings
from forebay._proxy.wire import WireError

if TYPE_CHECKING:
    from forebay._proxy.client import Client

_REFUSED_SETTING = ("22", "42", "55P02", "0A", "3F")
_COMPUTED = "computed setting"
_stamps = count(1)


def attach(client: Client, server: Server) -> bool:
    """False if the client must wait for `client.prepared`."""
    client.server, server.client, server.scope = server, client, client.scope
    returning = server.stamp == client.stamp
    server.stamp = client.stamp = next(_stamps)
    if returning:
        return True
    if server.settings is client.settings and not server.dirty:
        return True
    if (
        server.settings is state.DEFAULTS
        and client.settings is client.startup
        and _suits_as_new(client, server)
    ):
        server.settings = client.settings
        return True
    sql = preparation(server, client.settings)
    server.run(wire.query(sql), partial(_attached, client, server))
    return False


def _suits_as_new(client: Client, server: Server) -> bool:
    """Many drivers ask for nothing but the encoding that the server has anyway."""
    if server.dirty or client.settings.values.keys() != {state.ENCODING}:
        return False
    return client.settings.values[state.ENCODING].translate(None, b"'-").upper() == server.reported.get(
        state.ENCODING
    )


def preparation(server: Server, settings: Settings) -> bytes:
    """SQL that fits the session for another client. If it fails, the server must not be used again."""
    group, present = server.group, server.settings
    server.settings = settings
    if server.dirty or (group.connect_query and present.values.keys() - settings.values.keys()):
        return _reset(server, everything=False) + state.additions(state.DEFAULTS, settings)
    return state.change(present, settings)


def _reset(server: Server, *, everything: bool) -> bytes:
    server.dirty = server.group.routines.covert
    server.group.totals.resets += 1
    if not (everything or server.group.connect_query):
        return state.RESET_BUT_STATEMENTS
    server.prepared.clear()
    return state.RESET_ALL + server.group.connect_query


def _attached(client: Client, server: Server, rows: Rows, error: WireError | None) -> None:
    if error is None:
        client.prepared(rows, None)
    elif error.sqlstate.startswith(_REFUSED_SETTING) and not server.broken:
        server.dirty, server.stamp = True, 0
        client.disconnect(error)
    else:  # nothing of the client's has been sent, so another socket will do
        server.broken = True
        client.server = server.client = None
        client.relay.lender.give_back(server, monotonic())
        client.relay.lender.retry(client, client.requested_at, error)


def greet(client: Client, parameters: bytes) -> None:
    client.greeted = True
    name = wire.parameter_status(state.APPLICATION, client.startup.values.get(state.APPLICATION, b""))
    client.send(parameters + name + wire.message(b"K", client.key) + wire.READY)


def settle(client: Client, server: Server, now: float) -> None:
    """The session is at rest, but may not be fit to leave its client."""
    if server.shifted:  # a trigger or a function has changed a setting that the server reports
        server.shifted.clear()
        client.suspect(server).everything = True
    audit = server.audit
    if client.farewell is not None:
        client.disconnect(client.farewell)
    elif audit is not None and not audit.of_session and not server.group.is_check_due(now):
        server.audit = None  # another socket has done it
        settle(client, server, now)
    elif audit is not None and (audit.resets or not client.keeps_server):
        server.audit, client.blocked = None, True
        _audit(client, server, audit, server.group.routines, surveyed=client.keeps_server)
    elif server.copied:
        client.blocked = True
        server.run(wire.SYNC, client.prepared, tell=True)
    elif client.pinned or (client.keeps_server and client.transactions):
        server.scope, server.audit = client.scope, None
    else:
        detach(client, server, now)


def _audit(client: Client, server: Server, audit: Audit, routines: Routines, *, surveyed: bool) -> None:
    """Ask what the session holds. If the database's code has changed, read it and ask again."""

    def answered(rows: Rows, error: WireError | None) -> None:
        if error is not None:
            _audit_failed(client, server, audit, error)
        elif rows[0][-1] == routines.version:
            server.group.checked_at = monotonic()
            _audited(client, server, audit, routines, rows)
        elif surveyed:
            _audited(client, server, audit, routines, rows)
        elif audit.of_session and not audit.runs_code:  # or a restore would read them all after each one
            server.group.learn(routines.outdated())
            server.group.checked_at = -inf
            _audited(client, server, audit, routines, rows)
        else:
            server.run(wire.query(SURVEY), partial(read, rows[0][-1]), tell=True)

    def read(version: bytes | None, rows: Rows, error: WireError | None) -> None:
        if error is not None:
            _audit_failed(client, server, audit, error)
        else:
            server.group.learn(Routines.from_survey(version, rows))
            _audit(client, server, audit, server.group.routines, surveyed=True)

    server.run(wire.query(audit.sql(server.settings, routines)), answered, tell=True)


def _audit_failed(client: Client, server: Server, audit: Audit, error: WireError) -> None:
    """By the client's own statement_timeout, perhaps. The next transaction asks again."""
    if server.lost and (audit.of_session or client.pinned):
        client.disconnect(error)
        return
    if server.lost:  # it held nothing of the client's
        detach(client, server, monotonic())
        return
    if not audit.of_session:
        server.dirty = True
        client.prepared([], None)
        return
    _pin(client, ", ".join(filter(None, ("unknown state", _COMPUTED * (_COMPUTED in client.pinned)))))
    client.scope = object()
    client.prepared([], None)
    if client.server is server:
        client.suspect(server).merge(audit)


def _audited(client: Client, server: Server, audit: Audit, routines: Routines, rows: Rows) -> None:
    if not audit.of_session:
        client.prepared([], None)
        return
    user = server.group.destination.user
    pins, found = audit.findings(rows, client.startup, server.settings, user, routines)
    lasting = [
        "setseed or load" * server.indelible,
        _COMPUTED * (_COMPUTED in client.pinned or audit.may_call(routines.computing)),
    ]
    _pin(client, pins := ", ".join(filter(None, (pins, *lasting))))
    client.settings = server.settings = state.settings_of({**client.startup.values, **found.values})
    # A temporary table hides any other of its name, so statements that saw one are nobody else's.
    client.scope = object() if state.TEMP_TABLE in pins else client.settings.scope
    server.scope = client.scope
    if client.settings is found:
        client.prepared(rows, None)
    else:  # RESET returns to the startup parameters, which the server has never seen as such
        server.run(wire.query(state.additions(found, client.settings)), client.prepared, tell=True)


def _pin(client: Client, pins: str) -> None:
    if not client.keeps_server:
        client.group.totals.pins += bool(pins and not client.pinned)
        client.pinned = pins
        client.yielding &= not pins


def detach(client: Client, server: Server, now: float) -> None:
    client.server = server.client = None
    if client.stalled_since:
        server.transport.resume_reading()
    if server.congested:
        client.throttle()
    if client.moving_to is not None:
        client.moving_to.admit(client)
    client.yielding = False
    if client.blocked:  # the rest of its pipeline goes to the back of the line
        client.relay.loop.call_soon(client.resume)
    client.relay.lender.give_back(server, now)


def abandon(client: Client, server: Server, *, cut_short: bool) -> None:
    """The client has gone. Its locks are freed at once, and its statement is stopped."""
    client.server = server.client = None
    give_back = partial(_give_back, server)
    server.broken |= server.indelible
    if server.errand is not None and not server.broken:
        server.errand = lambda rows, error: _give_back(server, rows, error) if error else _clean(server)
    elif server.broken or server.busy or server.cancels or cut_short:
        server.broken = True
        if server.errand is not None:
            server.errand = give_back
        give_back([], None)
    elif server.status != IDLE or server.dirty or server.shifted or client.keeps_server:
        _clean(server)
    else:
        server.transport.resume_reading()
        give_back([], None)


def _clean(server: Server) -> None:
    server.shifted.clear()
    rollback = b"" if server.status == IDLE else b"ROLLBACK;"
    server.settings, server.audit, server.stamp = state.DEFAULTS, None, 0
    server.group.plan_check(server, monotonic())
    server.run(wire.query(rollback + _reset(server, everything=True)), partial(_give_back, server))


def _give_back(server: Server, rows: Rows, error: WireError | None) -> None:
    server.broken |= error is not None
    server.group.relay.lender.give_back(server, monotonic())
