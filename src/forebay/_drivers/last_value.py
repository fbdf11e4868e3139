"""A generated key can be asked for only on the connection that generated it."""

import re

from forebay._errors import ConfigError

_ASKS = re.compile(
    r"\s*select\s+((pg_catalog\.)?(lastval|currval)\s*\(|last_insert_(row)?id\s*\(\s*\))", re.IGNORECASE
).match


def refuse_last_value(sql: object) -> None:
    """For a statement that has a lease to itself, and so would read some earlier borrower's key."""
    if type(sql) is str and _ASKS(sql):
        raise ConfigError(
            "each call takes a connection of its own, so this could return another request's key; "
            "use RETURNING, or run it beside the INSERT in one `with pool.connection()` block"
        )
