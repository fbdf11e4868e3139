"""What a reset must clear, and what it must put back."""

import pytest

STATE = (
    "SELECT DATABASE(), CURRENT_ROLE(), @@autocommit, @@sql_mode, @@time_zone, @@character_set_client,"
    " @@character_set_results, @@collation_connection, @@innodb_lock_wait_timeout, @left, @init,"
    " IS_USED_LOCK('left'), 'é'"
)


@pytest.mark.parametrize(
    "options", [{}, {"autocommit": True, "sql_mode": "ANSI_QUOTES", "charset": "latin1"}]
)
async def test_a_session_goes_back_to_how_it_started(backend, options):
    role = f"{backend.user}_role"
    backend.server.query(f"CREATE ROLE {role}; GRANT {role} TO {backend.user}@'127.0.0.1'")
    pool = backend.pool(max_connections=1, options={**options, "init_command": "SELECT @init := 7"})
    async with pool.connection("a") as lease:
        start = await lease.rows(STATE)
        assert (start[0][2], start[0][-3:]) == (bool(options), (7, None, "é"))
        await lease.call(lease.conn.autocommit, not options)
        rename = lease.conn.set_charset if backend.asynchronous else lease.conn.set_character_set
        await lease.call(rename, "cp850")
        for sql in (
            f"SET ROLE {role}",
            "SET sql_mode = 'NO_BACKSLASH_ESCAPES', time_zone = '+03:00', innodb_lock_wait_timeout = 9",
            "SET @left = GET_LOCK('left', 0), @init = 0",
            "CREATE TEMPORARY TABLE owner (name text)",
            "USE tenant_b",
        ):
            await lease.rows(sql)
    assert backend.admin("a", "SELECT IS_USED_LOCK('left')") == [(None,)]
    async with pool.connection("a") as lease:
        assert await lease.rows(STATE) == start
        assert await lease.value("SELECT name FROM owner") == "a"
        assert lease.conn.get_autocommit() == lease.conn.autocommit_mode == bool(options)
    assert pool.stats().connects == 1


async def test_a_default_role_comes_back(backend):
    role, user = f"{backend.user}_role", f"{backend.user}@'127.0.0.1'"
    word = "TO" if backend.server.flavour == "mysql" else "FOR"
    backend.server.query(f"CREATE ROLE {role}; GRANT {role} TO {user}; SET DEFAULT ROLE {role} {word} {user}")
    pool = backend.pool()
    async with pool.connection("a") as lease:
        await lease.rows("SET ROLE NONE")
    async with pool.connection("b") as lease:
        assert role in await lease.value("SELECT CURRENT_ROLE()")


async def test_what_init_connect_set_comes_back(backend, set_global):
    set_global("init_connect", "SET time_zone = '+05:00', sql_mode = ''")
    pool = backend.pool()
    for tenant in "ab":
        async with pool.connection(tenant) as lease:
            assert await lease.rows("SELECT @@time_zone, @@sql_mode") == [("+05:00", "")]


async def test_an_insert_id_does_not_reach_another_tenant(backend):
    backend.admin("a", "CREATE TABLE IF NOT EXISTS counted (id serial)")
    pool = backend.pool()
    await pool.call(pool.pool.execute, "INSERT INTO counted VALUES ()", tenant="a")
    async with pool.connection("b") as lease:
        assert await lease.value("SELECT LAST_INSERT_ID()") == 0


async def test_a_pool_without_tenants_returns_to_its_database(backend):
    pool = backend.pool(backend.url("a"))
    async with pool.connection() as lease:
        await lease.call(lease.conn.select_db, "tenant_b")
    assert (await pool.owner(), pool.stats().connects) == ("a", 1)


async def test_plain_statements_need_no_reset(backend):
    pool = backend.pool()
    resets = "SHOW GLOBAL STATUS LIKE 'Com_change_db'"
    await pool.owner("a")
    before = backend.server.query(resets)
    assert await pool.call(pool.pool.fetchall, "SELECT %s", ["GET_LOCK()"], tenant="a") == [("GET_LOCK()",)]
    assert backend.server.query(resets) == before


async def test_a_read_leaves_no_snapshot_behind(backend):
    backend.create(name := backend.user)
    pool = backend.pool()
    await pool.owner(name)
    backend.admin(name, "UPDATE owner SET name = 'new'")
    assert await pool.owner(name) == "new"


async def test_the_hook_runs_again_and_never_in_a_tenants_database(backend):
    sql = "SET @seen = COALESCE(DATABASE(), 'none')"
    pool = backend.pool(on_connect=lambda conn: conn.query(sql))
    for tenant, seen in (("a", "none"), ("b", "information_schema")):
        async with pool.connection(tenant) as lease:
            assert await lease.rows("SELECT @seen, name FROM owner") == [(seen, tenant)]


@pytest.mark.parametrize("backend", ["asyncmy"], indirect=True)
async def test_cached_statements_do_not_cross_databases(backend):
    pool = backend.pool(options={"stmt_cache_size": 8}).pool
    for tenant in "aabba":
        assert await pool.fetchone("SELECT name FROM owner WHERE 1 = %s", [1], tenant=tenant) == (tenant,)
    async with pool.connection("a") as conn:
        assert len(conn._stmt_cache) == 1
