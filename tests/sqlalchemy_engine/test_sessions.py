import pytest
import sqlmodel
from sqlalchemy import select, text
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

import forebay
from forebay.sqlalchemy import for_tenant
from tests.sqlalchemy_engine.conftest import blocking


class Base(DeclarativeBase):
    pass


class Item(Base):
    __tablename__ = "item"
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)


class Owner(sqlmodel.SQLModel, table=True):
    name: str = sqlmodel.Field(primary_key=True)


@blocking
def test_a_session_refuses_a_second_tenant(engines, fresh_id):
    with Session(engines(), expire_on_commit=False) as session:
        with forebay.tenant("a"):
            session.add(item := Item(id=fresh_id))
            session.commit()
        uses = (
            lambda: session.get(Item, fresh_id),  # a hit in the identity map
            lambda: session.merge(Item(id=fresh_id)),
            lambda: session.add(Item(id=-1)),
            lambda: session.execute(text("SELECT 1")),
            lambda: session.scalars(select(Item)),
            session.connection,
        )
        for _ in ("between transactions", "inside one"):
            for use in uses:
                with forebay.tenant("b"), pytest.raises(forebay.TenantMismatch):
                    use()
            with forebay.tenant("a"):
                session.refresh(item)


@blocking
def test_what_was_added_for_one_tenant_is_not_flushed_to_another(engines, fresh_id):
    with Session(binds={Item: engines()}) as session:
        with forebay.tenant("a"):
            session.add(Item(id=fresh_id))
        with forebay.tenant("b"), pytest.raises(forebay.TenantMismatch):
            session.commit()
    assert not engines.backend.has_item(fresh_id, "b")


@blocking
def test_a_session_and_its_instances_stay_with_their_tenant(engines, fresh_id):
    engine = engines()
    with Session(engine) as session:
        with forebay.tenant("a"):
            session.add(item := Item(id=fresh_id))
            session.commit()
        assert item.id == fresh_id  # expired, and read again outside the block
    with Session(for_tenant(engine, "b")) as session, pytest.raises(forebay.TenantMismatch):
        session.add(item)
    with Session(engine) as session, pytest.raises(forebay.NoTenant):
        session.get(Item, fresh_id)
    with forebay.tenant("b"), Session(for_tenant(engine, "a")) as session:
        session.delete(item)
        session.commit()
    assert not engines.backend.has_item(fresh_id)


@blocking
def test_sqlmodel(engines):
    engine = engines()
    for tenant in "ab":
        with forebay.tenant(tenant), sqlmodel.Session(engine) as session:
            owner = session.exec(sqlmodel.select(Owner)).one()
            assert owner.name == tenant
            with forebay.tenant("c"), pytest.raises(forebay.TenantMismatch):
                session.get(Owner, owner.name)
