"""What the data path is told, and what it counts. Times are in seconds."""

from asyncio import Transport
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from typing import Literal

Mode = Literal["session", "transaction", "statement"]


@dataclass(frozen=True, slots=True)
class Destination:
    """Where a client's statements go. Only clients with equal destinations share sockets."""

    name: str  # the database as the client named it, which is the tenant
    host: str
    port: int
    dbname: str
    user: str  # the login on the server
    connect_query: str = ""
    tls: Hashable = None  # for `Dial` alone
    # For the rest, the value last given holds.
    mode: Mode = field(default="transaction", compare=False)
    pool_size: int = field(default=0, compare=False)  # 0 is no limit, here and below
    max_db_connections: int = field(default=0, compare=False)
    max_user_connections: int = field(default=0, compare=False)
    listed: bool = field(default=True, compare=False)  # false if only the client says that it exists
    credentials: object = field(default=None, compare=False, repr=False)  # for `Dial` alone


@dataclass(frozen=True, slots=True)
class Session:
    """A server connection that has logged in and been read up to its first ReadyForQuery."""

    transport: Transport
    parameters: dict[bytes, bytes]  # from ParameterStatus
    pid: int
    cancel: Callable[[], Awaitable[None]]  # sends a CancelRequest, and returns once the server has hung up


Dial = Callable[[Destination], Awaitable[Session]]


@dataclass(frozen=True, slots=True)
class Rules:
    """Limits on clients. 0 is none."""

    query_wait_timeout: float = 120
    query_timeout: float = 0.0
    idle_transaction_timeout: float = 0.0
    transaction_timeout: float = 0.0
    client_idle_timeout: float = 0.0
    client_stall_timeout: float = 10  # for a client that keeps a socket from others by not reading
    max_packet_size: int = 2**31 - 1
    max_prepared_statements: int = 200  # on each server connection
    disable_pqexec: bool = False
    reuse_servers: bool = True  # false closes a server connection after one use


@dataclass(slots=True)
class Totals:
    """One database's counts since the start."""

    transactions: int = 0
    queries: int = 0
    assignments: int = 0  # of a server connection to a client
    received: int = 0  # bytes from clients
    sent: int = 0
    transaction_time: float = 0.0
    query_time: float = 0.0
    wait_time: float = 0.0
    pins: int = 0
    resets: int = 0
