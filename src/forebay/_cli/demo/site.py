"""What the demo needs from the place where its tenants live."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

ORDERS = 500
Rows = Sequence[Sequence[Any]]


@dataclass(frozen=True)
class Connection:
    """One connection of any driver, as blocking calls. `fetch` takes SQL, then parameters."""

    fetch: Callable[..., Rows]
    close: Callable[[], object]


@dataclass(frozen=True)
class Contestant:
    """A way to serve tenants. `fetch` takes a tenant, a statement and its parameter."""

    fetch: Callable[[str, str, int], Rows]
    connects: Callable[[], int]
    close: Callable[[], object]


class Site(Protocol):
    description: str
    counted_by: str
    room: int
    """The most connections that the demo may hold at once."""
    read_order: str
    """A statement that takes an order's id. Its first column ends with the tenant's name."""

    def create(self, tenants: Sequence[str]) -> Generator[object, None, None]:
        """Create the tenants' databases, yielding after each."""

    def remove(self) -> None:
        """Remove whatever `create` made, however far it got."""

    def connect(self, tenant: str) -> Connection: ...

    def forebay(self, budget: int) -> Contestant: ...

    def open_connections(self) -> int:
        """The tenants' open connections, as the database and not a pool sees them."""

    def redact(self, text: str) -> str: ...


# A small shop. Its size matters: SQLite parses the whole schema for each new connection.
_TABLES = """
    customers addresses products variants categories prices stock warehouses suppliers carts
    orders order_lines payments refunds invoices shipments returns coupons reviews users roles
    sessions api_keys webhooks audit_log
""".split()  # noqa: SIM905
TABLE_COUNT = len(_TABLES)


def schema() -> list[str]:
    """Statements that build and fill one tenant's database, in SQL that both engines take."""
    statements = []
    for table in _TABLES:
        statements += [
            (
                f"create table {table} (id integer primary key, owner_id integer not null,"
                " reference varchar(40) not null unique, status varchar(20) not null default 'new',"
                " amount numeric(12, 2) check (amount >= 0), note varchar(200),"
                " created_at timestamp not null default current_timestamp, updated_at timestamp)"
            ),
            f"create index {table}_by_owner on {table} (owner_id, created_at)",
        ]
    rows = ", ".join(f"({n}, {n % 50}, 'order-{n}', {n % 90 + 10})" for n in range(ORDERS))
    return [*statements, f"insert into orders (id, owner_id, reference, amount) values {rows}"]
