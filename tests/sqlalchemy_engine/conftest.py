"""Each test is written once, in SQLAlchemy's blocking style. On asyncio it runs in SQLAlchemy's greenlet."""

import inspect

import pytest
from sqlalchemy.util import await_only, greenlet_spawn

from forebay.sqlalchemy import create_async_engine, create_engine, pool_of
from tests.contract.conftest import ALL, MYSQL, POSTGRES, build_backend, fresh_id, tenant_postgres  # noqa: F401


class Engines:
    def __init__(self, backend):
        self.backend, self.made = backend, []

    def __call__(self, url=None, **arguments):
        create = create_async_engine if self.backend.asynchronous else create_engine
        self.made.append(engine := create(url or self.backend.url("{tenant}"), **arguments))
        return getattr(engine, "sync_engine", engine)

    @staticmethod
    def wait(result):
        return await_only(result) if inspect.isawaitable(result) else result

    def close(self):
        for engine in self.made:
            self.wait(pool_of(engine).close(0))


def engines_on(names):
    @pytest.fixture(params=names)
    def fixture(request):
        return Engines(build_backend(request))

    return fixture


engines = engines_on(ALL)
server_engines = engines_on([*POSTGRES, *MYSQL])
postgres_engines = engines_on(POSTGRES)
asyncpg_engines = engines_on(["asyncpg"])


def blocking(test):
    """Run a blocking test, and then close its pools, where the asyncio drivers can wait."""

    async def run(**fixtures):
        made = next(value for value in fixtures.values() if isinstance(value, Engines))
        try:
            await greenlet_spawn(test, **fixtures)
        finally:
            await greenlet_spawn(made.close)

    run.__signature__ = inspect.signature(test)
    return run
