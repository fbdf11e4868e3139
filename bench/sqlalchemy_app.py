"""The FastAPI benchmark's server. Its arguments: a URL, a port, and each engine's size or 0 for forebay."""

import asyncio
import sys
from typing import Annotated

import uvicorn
from fastapi import FastAPI, Header
from sqlalchemy import column, select, table
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

import forebay.sqlalchemy
from bench.lru import Lru
from forebay.asgi import TenantMiddleware, from_header

BUDGET = 30
QUERY = select(column("name")).select_from(table("items")).where(column("id") == 7)


async def read(engine):
    async with AsyncSession(engine) as session:
        assert await session.scalar(QUERY) == "item 7"


class Engines:
    """A driver for `Lru`, whose pools are engines."""

    event = asyncio.Event

    async def open_for_lru(self, url, size):
        return create_async_engine(url, pool_size=size, max_overflow=0)

    def lease(self, engine):
        return engine

    async def serve(self, engine, tenant):
        await read(engine)

    async def close(self, engine):
        await engine.dispose()


def create_app(url, size):
    app = FastAPI()
    if size:
        lru = Lru(Engines(), f"{url}?ssl=disable", BUDGET // size, size)
    else:
        engine = forebay.sqlalchemy.create_async_engine(f"{url}?sslmode=disable", max_connections=BUDGET)

    @app.get("/")
    async def item(x_tenant: Annotated[str, Header()]):
        await (lru.request(x_tenant) if size else read(engine))

    if size:
        return app
    return TenantMiddleware(app, pool=forebay.sqlalchemy.pool_of(engine), tenant=from_header("x-tenant"))


if __name__ == "__main__":
    url, port, size = sys.argv[1:]
    uvicorn.run(create_app(url, int(size)), port=int(port), access_log=False)
