"""A dialect remembers the default schema of its first connection, and MySQL's puts that name in its SQL.

Here each connection is asked for its own.
"""

from contextvars import ContextVar
from functools import cache, wraps
from inspect import isfunction, signature
from typing import Any

from sqlalchemy import Inspector

_KEY = "forebay.default_schema"
_reflecting: ContextVar[Any] = ContextVar("forebay.reflecting", default=None)


def reflect_per_connection(dialect: Any) -> None:
    kind: Any = type(dialect)
    dialect.__class__ = _per_connection(kind)


def _default_schema(connection: Any) -> Any:
    if _KEY not in connection.info:
        connection.info[_KEY] = connection.dialect._get_default_schema_name(connection)
    return connection.info[_KEY]


def _noting_connection(method: Any) -> Any:
    @wraps(method)
    def call(self: Any, connection: Any, *args: Any, **kwargs: Any) -> Any:
        token = _reflecting.set(connection)
        try:
            return method(self, connection, *args, **kwargs)
        finally:
            _reflecting.reset(token)

    return call


@cache
def _per_connection(dialect_type: Any) -> Any:
    class TenantInspector(getattr(dialect_type, "inspector", Inspector)):  # type: ignore[misc]
        @property
        def default_schema_name(self) -> Any:
            with self._operation_context() as connection:
                return _default_schema(connection)

    def default_schema_name(_: Any) -> Any:
        connection = _reflecting.get()
        return None if connection is None else _default_schema(connection)

    members = {
        name: _noting_connection(method)
        for name in dir(dialect_type)
        if name.startswith(("get_", "has_"))
        and isfunction(method := getattr(dialect_type, name))
        and list(signature(method).parameters)[1:2] == ["connection"]
    }
    members.update(
        inspector=TenantInspector,
        default_schema_name=property(default_schema_name, lambda *_: None),
        supports_statement_cache=True,
    )
    return type(dialect_type.__name__, (dialect_type,), members)
