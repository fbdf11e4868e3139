"""The limits on how long a client may take. They are checked in rounds, so that no request needs a timer."""

from forebay._drivers.link import Fault
from forebay._proxy import wire
from forebay._proxy.client import Client
from forebay._proxy.records import Rules
from forebay._proxy.server import IDLE, Server
from forebay._proxy.wire import WireError

_PREPARED_AND_LEFT = 0.1


def check_holder(client: Client, server: Server, rules: Rules, now: float) -> None:
    def past(limit: float, since: float) -> bool:
        return bool(limit) and now - since >= limit

    running = server.link.running
    open_transaction = server.status != IDLE or (server.unsynced and not server.copying)
    quiet_since = max(client.requested_at, client.answered_at)
    sending = client.remaining and not server.congested
    stalled_since = client.stalled_since or (client.requested_at if sending else now)
    if past(rules.client_stall_timeout, stalled_since) and client.relay.lender.is_wanted(server):
        text = "client_stall_timeout: the client stopped reading or sending while others waited"
        client.disconnect(WireError("08006", text))
    elif running and past(rules.query_timeout, server.requested_at):
        client.disconnect(WireError("57014", "query_timeout: the statement ran too long"))
    elif (running or open_transaction) and past(rules.transaction_timeout, server.began_at):
        client.disconnect(WireError("25P04", "transaction_timeout: the transaction ran too long"))
    elif open_transaction and not running and past(rules.idle_transaction_timeout, quiet_since):
        client.disconnect(WireError("25P03", "idle_transaction_timeout: the transaction was idle too long"))
    elif _has_only_prepared(client, server) and past(_PREPARED_AND_LEFT, quiet_since):
        # asyncpg ends a Parse with Flush, and may not send the Sync for hours.
        server.unsynced, client.blocked = False, True
        server.run(wire.SYNC, client.prepared, tell=True)


def _has_only_prepared(client: Client, server: Server) -> bool:
    if not server.unsynced or server.status != IDLE or server.expected or server.errand or server.cancels:
        return False
    midway = client.executed or client.skipping or client.remaining or server.remaining
    return not (midway or client.keeps_server)


def check_errand(server: Server, limit: float, now: float) -> None:
    """The proxy's own statements are brief, so a server that sits on one is given up."""
    if server.errand is not None and now - server.requested_at >= limit:
        server.link.fault = Fault.INTERRUPTED
        server.transport.abort()


def check_idler(client: Client, rules: Rules, now: float) -> None:
    server = client.server
    if client.wait is None and (server is None or server.link.at_rest()):
        quiet_since = max(client.requested_at, client.answered_at)
        if now - quiet_since >= rules.client_idle_timeout:
            client.disconnect(WireError("57P05", "client_idle_timeout: the connection was idle too long"))
