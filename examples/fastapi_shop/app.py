"""Only the engine and the middleware know about tenants."""

from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException, Path
from pydantic import BaseModel, Field
from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker

from examples.fastapi_shop.models import Base, Order
from forebay.asgi import TenantMiddleware, from_header
from forebay.sqlalchemy import create_async_engine, pool_of

LARGEST = 2**31 - 1


class NewOrder(BaseModel):
    item: str = Field(min_length=1, max_length=100)
    cents: int = Field(ge=0, le=LARGEST)


class SavedOrder(NewOrder):
    id: int


def create_app(url, tenants):
    engine = create_async_engine(url, max_connections=10)
    sessions = async_sessionmaker(engine, expire_on_commit=False)

    async def create_tables(tenant):
        async with engine.begin() as conn:
            await conn.run_sync(Base.metadata.create_all)

    @asynccontextmanager
    async def lifespan(app):
        (await pool_of(engine).each_tenant(create_tables, tenants)).raise_errors()
        yield

    async def session():
        async with sessions() as opened:
            yield opened

    # With scope="function" the connection goes back before the response is sent, however slow the client.
    Db = Annotated[AsyncSession, Depends(session, scope="function")]
    app = FastAPI(lifespan=lifespan)

    @app.post("/orders", status_code=201, response_model=SavedOrder)
    async def place_order(new: NewOrder, db: Db):
        db.add(order := Order(**new.model_dump()))
        await db.commit()
        return order

    @app.get("/orders", response_model=list[SavedOrder])
    async def latest_orders(db: Db):
        return (await db.scalars(select(Order).order_by(Order.id.desc()).limit(100))).all()

    @app.get("/orders/{number}", response_model=SavedOrder)
    async def one_order(number: Annotated[int, Path(ge=1, le=LARGEST)], db: Db):
        if (order := await db.get(Order, number)) is None:
            raise HTTPException(404, "no such order")
        return order

    # Anyone can send a header. A real shop takes the tenant from a verified token.
    return TenantMiddleware(app, pool=pool_of(engine), tenant=from_header("x-tenant"))
