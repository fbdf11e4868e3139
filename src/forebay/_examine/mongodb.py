"""MongoDB, from `serverStatus` and `$currentOp`."""

import json
import time
from typing import Any
from urllib.parse import quote, urlencode

from forebay._examine.limits import Limit
from forebay._examine.pressure import add_churn, add_limits, add_refusals
from forebay._examine.redaction import without_secrets
from forebay._examine.report import Examination, Table, Unseen
from forebay._examine.sessions import ACTIVE, IDLE, IDLE_IN_TRANSACTION, Session, add_census, add_stalls
from forebay._examine.visit import DOCTOR, PATIENCE, Row, ServerError, described, password_of
from forebay._tenancy.mongodb import MONITORS, without_pool_sizes
from forebay._tenancy.urls import PLACEHOLDER, Address, Login

_UNAUTHORIZED = 13
_OWN_SOCKETS = 1 + MONITORS
# Commands that wait by design: monitors, change streams and replication.
_WAITING = ("hello", "isMaster", "ismaster", "getMore")
_COUNTERS = ("current", "available", "active", "totalCreated", "rejected")
_FIELDS = "type connectionId opid active client client_s appName effectiveUsers ns microsecs_running"
# A command's values stay on the server: only its name is fetched.
_SHAPE = {
    **dict.fromkeys(_FIELDS.split(), 1),
    "session": "$lsid.id",
    "inactive": "$transaction.timeInactiveMicros",
    "name": {"$arrayElemAt": [{"$map": {"input": {"$objectToArray": "$command"}, "in": "$$this.k"}}, 0]},
}


def examine(address: Address, seconds: float) -> Examination:
    import pymongo

    login = address.login
    try:
        with _client(address) as client:
            _reach(client)
            return _examine(client, login, seconds)
    except (pymongo.errors.PyMongoError, ValueError, OSError) as error:
        reason = described(str(error).partition(" (configured timeouts")[0].partition(", Timeout:")[0], login)
        if "connection closed" in reason or "reset by peer" in reason:
            reason += ". A server does that when it has no connection to spare, or requires TLS"
        raise ServerError(f"cannot examine {login.server}: {reason}") from None


def _client(address: Address) -> Any:
    import pymongo

    login, database = address
    # As in the pool: one login for every tenant lives in `admin`.
    path = "" if PLACEHOLDER in (database or "") else quote(database or "")
    query = urlencode(without_pool_sizes(login.query), safe=":,", quote_via=quote)
    return pymongo.MongoClient[Row](
        f"{login.driver}://{login.hosts}/{path}?{query}",
        **{"username": login.user, "password": password_of(login)} if login.user else {},  # type: ignore[arg-type]
        appname=DOCTOR,
        connect=True,
        maxPoolSize=1,
        serverMonitoringMode="poll",
        readPreference="primaryPreferred",
        timeoutMS=PATIENCE * 1000,
        connectTimeoutMS=PATIENCE * 1000,
    )


def _reach(client: Any) -> None:
    """PyMongo would go on waiting after every member has failed."""
    deadline = time.monotonic() + PATIENCE
    while not (topology := client.topology_description).has_known_servers:
        causes = [member.error for member in topology.server_descriptions().values()]
        if causes and all(causes):
            raise causes[0]
        if time.monotonic() > deadline:
            raise TimeoutError(f"no member that the URL describes answered in {PATIENCE} s")
        time.sleep(0.01)


def _examine(client: Any, login: Login, seconds: float) -> Examination:
    admin = client.admin
    users = admin.command("connectionStatus")["authInfo"]["authenticatedUsers"]
    before, started = _permitted(admin.command, "serverStatus"), time.monotonic()
    after = None
    if before:
        time.sleep(seconds)
        after = admin.command("serverStatus")
    elapsed = time.monotonic() - started if after else 0.0
    build = after or _permitted(admin.command, "buildInfo") or {}
    found = Examination(f"MongoDB {build.get('version', '')}".strip(), login.server, elapsed)
    everyone = _permitted(_operations, admin, True)
    operations = everyone if everyone is not None else _permitted(_operations, admin, False)
    if operations is None and not after:
        raise ServerError(f"{login.server} shows nothing to this login; use one with the role clusterMonitor")
    sessions = [_session(each, login) for each in operations or () if each.get("appName") != DOCTOR]
    connections = [session for session in sessions if session.state != IDLE_IN_TRANSACTION]
    if after:
        _add_counters(found, before["connections"], after["connections"], connections)
    add_census(found, connections, "application", "client")
    add_stalls(
        found,
        sessions,
        lambda session: f'db.adminCommand({{killSessions: [{{id: UUID("{session.id}")}}]}})',
        "a lower transactionLifetimeLimitSeconds",
    )
    missed = ["the counts of connections and their growth"] * (not after)
    missed += ["other users' connections and operations"] * (everyone is None)
    if missed:
        grants = tuple(
            f"db.getSiblingDB({json.dumps(user['db'])}).grantRolesToUser({json.dumps(user['user'])},"
            ' [{role: "clusterMonitor", db: "admin"}])'
            for user in users
        )
        what = f"{'; '.join(missed).capitalize()}."
        found.unseen.append(Unseen(what, "An administrator can grant the role clusterMonitor.", grants))
    if len(client.nodes) > 1:
        mend = "Examine each by its own address, with directConnection=true."
        found.unseen.append(Unseen("The connections of all members but one, the primary if it is up.", mend))
    return found


def _permitted(call: Any, *args: object) -> Any:
    from pymongo.errors import OperationFailure

    try:
        return call(*args)
    except OperationFailure as error:
        if error.code != _UNAUTHORIZED:
            raise
        return None


def _operations(admin: Any, everyone: bool) -> list[Row]:
    stage = {"allUsers": everyone, "idleConnections": True, "idleSessions": True, "localOps": True}
    clients = {"$or": [{"connectionId": {"$exists": True}}, {"type": "idleSession"}]}
    return list(admin.aggregate([{"$currentOp": stage}, {"$match": clients}, {"$project": _SHAPE}]))


def _session(operation: Row, login: Login) -> Session:
    name, space = operation.get("name"), operation.get("ns", "")
    if operation["type"] == "idleSession":
        key, state, micros = (
            str(operation["session"].as_uuid()),
            IDLE_IN_TRANSACTION,
            operation.get("inactive"),
        )
    else:
        is_working = operation.get("active") and name not in _WAITING
        key, state = operation["connectionId"], ACTIVE if is_working else IDLE
        micros = operation.get("microsecs_running")
    return Session(
        key,
        state,
        ", ".join(user["user"] for user in operation.get("effectiveUsers", ())),
        space.partition(".")[0],
        without_secrets(operation.get("appName", ""), login),
        (operation.get("client") or operation.get("client_s", "")).rpartition(":")[0],
        (micros or 0) / 1e6,
        f"{name} {space}" if name and state == ACTIVE else "",
    )


def _add_counters(found: Examination, before: Row, after: Row, sessions: list[Session]) -> None:
    counters = tuple(name for name in _COUNTERS if name in after)
    found.tables.append(Table("serverStatus connections", counters, [tuple(int(after[n]) for n in counters)]))
    usable, used = after["current"] + after["available"], after["current"] - MONITORS
    add_limits(found, [Limit("the server", "maxIncomingConnections", usable, used)], sessions)
    refused = before.get("rejected", 0), after.get("rejected", 0)
    add_refusals(found, *refused)
    created = after["totalCreated"] - before["totalCreated"]
    add_churn(found, created, before["current"] - _OWN_SOCKETS, after["current"] - _OWN_SOCKETS)
