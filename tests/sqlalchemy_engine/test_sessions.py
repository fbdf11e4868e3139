import pickle

import pytest
import sqlmodel
from sqlalchemy import select, text
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, make_transient, mapped_column

import forebay
from forebay.sqlalchemy import create_engine, for_tenant, pool_of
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


@blocking
def test_no_route_takes_an_instance_to_another_tenant(engines, fresh_id):
    engine = engines()
    with forebay.tenant("a"), Session(engine, expire_on_commit=False) as session:
        session.add(item := Item(id=fresh_id))
        session.commit()
    with Session(engine) as session:
        merged = session.merge(item, load=False)
    uses = (
        Session.add,
        Session.merge,
        lambda session, each: session.merge(each, load=False),
        lambda session, each: session.bulk_save_objects(iter([each])),
    )
    for each in (item, merged, pickle.loads(pickle.dumps(item))):
        for use in uses:
            with forebay.tenant("b"), Session(engine) as session, pytest.raises(forebay.TenantMismatch):
                use(session, each)
        with forebay.tenant("a"), Session(engine) as session:
            assert session.merge(each).id == fresh_id
    make_transient(item)
    with forebay.tenant("b"), Session(engine) as session, session.begin():
        session.bulk_save_objects(iter([item]))
    assert engines.backend.has_item(fresh_id, "b")


@blocking
def test_a_session_that_chooses_its_own_bind_remembers_who_added(engines, fresh_id):
    engine = engines()

    class Routing(Session):
        def get_bind(self, *args, **kwargs):
            return engine

    with Routing() as session:
        with forebay.tenant("a"):
            session.add(Item(id=fresh_id))
        with forebay.tenant("b"), pytest.raises(forebay.TenantMismatch):
            session.commit()
    assert not engines.backend.has_item(fresh_id, "b")


@blocking
def test_a_result_can_be_read_after_its_connection_has_gone_back(engines, caplog):
    engine = engines(max_connections=1)
    with forebay.tenant("a"), Session(engine) as session:
        plain, entities = session.execute(text("SELECT name FROM owner")), session.scalars(select(Owner))
        session.commit()
        with for_tenant(engine, "b").begin() as conn:
            begun = conn.execute(text("SELECT 1 UNION SELECT 2 UNION SELECT 3 ORDER BY 1"))
            assert begun.fetchone() == (1,)
        assert (plain.all(), entities.one().name, list(begun)) == ([("a",)], "a", [(2,), (3,)])
    assert not caplog.records


def test_an_endless_result_neither_holds_its_connection_nor_passes_for_complete(tmp_path):
    engine = create_engine(f"sqlite:///{tmp_path}/one.db")
    with pool_of(engine):
        with engine.connect() as conn:
            rows = conn.scalars(text("WITH c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c) SELECT n FROM c"))
        assert rows.fetchmany(2) == [1, 2]
        for _ in range(2):
            with pytest.raises(forebay.ConnectionReleased):
                rows.all()
