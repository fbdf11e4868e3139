"""The tenants' data, and the checks on it once traffic has stopped."""

import contextlib
from collections import Counter

import forebay


def create_tenants(server, homes):
    """Each has a ledger with no key, so that a repeated write shows. Its first row holds only its name."""
    server.create_databases(set(homes.values()))
    for database, tenants in _by_database(homes).items():
        with server.admin(database) as admin:
            admin.execute(
                "".join(
                    f"CREATE SCHEMA {tenant}; GRANT ALL ON SCHEMA {tenant} TO PUBLIC;"
                    f"CREATE TABLE {tenant}.ledger AS SELECT '{tenant}'::text tenant, NULL::text id;"
                    f"GRANT ALL ON {tenant}.ledger TO PUBLIC;"
                    for tenant in tenants
                )
            )


def check_writes(server, homes, journal):
    problems, stored = [], Counter()
    for database, tenants in _by_database(homes).items():
        query = " UNION ALL ".join(f"SELECT '{tenant}', * FROM {tenant}.ledger" for tenant in tenants)
        with server.admin(database) as admin:
            for schema, tenant, write in admin.execute(query):
                if tenant != schema:
                    problems.append(f"a write of {tenant} is in the schema of {schema}")
                if write is not None:
                    stored[write] += 1
    acknowledged = set(journal["acknowledged"])
    return [
        *problems,
        *(f"write {write} is stored {count} times" for write, count in stored.items() if count > 1),
        *(f"write {write} was acknowledged and is lost" for write in acknowledged - stored.keys()),
        *(
            f"write {write} is stored, though it never reached its commit"
            for write in stored.keys() - acknowledged - set(journal["doubtful"])
        ),
    ]


async def borrow_at_once(pool, tenants):
    async with contextlib.AsyncExitStack() as held:
        for tenant in tenants:
            if isinstance(pool, forebay.Pool):
                held.enter_context(pool.connection(tenant))
            else:
                await held.enter_async_context(pool.connection(tenant))


def _by_database(homes):
    return {home: [tenant for tenant in homes if homes[tenant] == home] for home in set(homes.values())}
