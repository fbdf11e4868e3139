"""A session belongs to the first tenant that it serves, and an instance to its session's.

SQLAlchemy has no event before a session takes a connection or reads its identity map, and a plain
`Session(engine)` must be safe too, so four of its methods are wrapped. Other engines pass through.
"""

from functools import wraps
from typing import Any, NamedTuple, cast

from sqlalchemy import event, exc
from sqlalchemy.orm import InstanceState, Mapper, Session, SessionTransaction

from forebay._errors import TenantMismatch
from forebay._tenancy.context import current_tenant, tenant
from forebay.sqlalchemy._engine import TenantConnection, TenantEngine

_OWNER = "_forebay_owner"
_ADDED_BY = "_forebay_added_by"  # tenants that added instances before the session's bind was known


class _Owner(NamedTuple):
    tenant: str
    follows: bool  # it came from `forebay.tenant`, not from a view or a connection


def guard() -> None:
    for kind, name, wrap in (
        (SessionTransaction, "_connection_for_bind", _guard_connections),
        (Session, "_identity_lookup", _guard_identity_map),
        (Session, "_merge", _guard_merge),
        (Session, "_bulk_save_mappings", _guard_bulk_save),
    ):
        method = getattr(kind, name)
        setattr(kind, name, wraps(method)(wrap(method)))
    event.listen(Session, "before_attach", _check_instance, raw=True)
    for name in ("loaded_as_persistent", "pending_to_persistent", "detached_to_persistent"):
        event.listen(Session, name, _mark, raw=True)
    event.listen(Mapper, "pickle", lambda state, pickled: _copy_mark(state.__dict__, pickled), raw=True)
    event.listen(Mapper, "unpickle", lambda state, pickled: _copy_mark(pickled, state.__dict__), raw=True)


def _has_tenants(bind: Any) -> bool:
    return isinstance(bind, TenantEngine | TenantConnection) and cast(Any, bind.engine.pool).has_tenants


def _claim(session: Session, name: str | None, *, follows: bool) -> str | None:
    """The session's tenant, which is `name` if it had none."""
    owner: _Owner | None = session.__dict__.get(_OWNER)
    if owner is None:
        if name is not None:
            session.__dict__[_OWNER] = _Owner(name, follows)
        return name
    if name is not None and name != owner.tenant:
        raise TenantMismatch("this session belongs to another tenant; open a session for each tenant")
    return owner.tenant


def _claim_for(session: Session, bind: Any) -> str | None:
    return _claim(session, bind.tenant or current_tenant(), follows=bind.tenant is None)


def _guard_connections(method: Any) -> Any:
    def guarded(transaction: SessionTransaction, bind: Any, *args: Any, **kwargs: Any) -> Any:
        if _has_tenants(bind):
            if bind.tenant is None:
                for added_by in transaction.session.__dict__.get(_ADDED_BY, ()):
                    _claim(transaction.session, added_by, follows=True)
            name = _claim_for(transaction.session, bind)
            if bind.tenant is None and name != current_tenant():  # its tenant's block has ended
                with tenant(name):
                    return method(transaction, bind, *args, **kwargs)
        return method(transaction, bind, *args, **kwargs)

    return guarded


def _guard_identity_map(method: Any) -> Any:
    def guarded(session: Session, *args: Any, **kwargs: Any) -> Any:
        owner = session.__dict__.get(_OWNER)
        if owner is not None and owner.follows:
            _claim(session, current_tenant(), follows=True)
        return method(session, *args, **kwargs)

    return guarded


def _guard_merge(method: Any) -> Any:
    def guarded(session: Session, state: Any, *args: Any, **kwargs: Any) -> Any:
        _check_instance(session, state)
        return method(session, state, *args, **kwargs)

    return _guard_identity_map(guarded)


def _guard_bulk_save(method: Any) -> Any:
    def guarded(session: Session, mapper: Any, mappings: Any, *args: Any, **kwargs: Any) -> Any:
        mappings = list(mappings)
        for state in mappings:
            if type(state) is InstanceState and _OWNER in state.__dict__:
                _check_instance(session, state)
        return method(session, mapper, mappings, *args, **kwargs)

    return guarded


def _bind_of(session: Session, state: Any) -> Any:
    if type(session).get_bind is not Session.get_bind:  # the application's own may not expect this call
        return session.bind
    try:
        return session.get_bind(state.mapper)
    except exc.UnboundExecutionError:
        return None


def _check_instance(session: Session, state: Any) -> None:
    bind = _bind_of(session, state)
    marked = state.__dict__.get(_OWNER) if state.key else None
    if _has_tenants(bind):
        name, follows = _claim_for(session, bind), bind.tenant is None
    elif bind is None and marked is not None:
        name, follows = _claim(session, None, follows=True), True
    else:
        if bind is None and (added_by := current_tenant()) is not None:
            session.__dict__.setdefault(_ADDED_BY, set()).add(added_by)
        return
    if marked is not None:
        if name not in (None, marked):
            raise TenantMismatch("this instance was loaded for another tenant; copy its values to a new one")
        _claim(session, marked, follows=follows)


def _mark(session: Session, state: Any) -> None:
    if (owner := session.__dict__.get(_OWNER)) is not None:
        state.__dict__[_OWNER] = owner.tenant


def _copy_mark(source: dict[str, Any], copy: dict[str, Any]) -> None:
    if _OWNER in source:
        copy[_OWNER] = source[_OWNER]
