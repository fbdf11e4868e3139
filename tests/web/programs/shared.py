import os

import forebay

pool = forebay.Pool(os.environ["DATABASE_URL"], max_connections=2, acquire_timeout=20)
records = []


def where():
    return pool.fetchone("select current_database()")[0]


def exhaust():
    with pool.connection(), pool.connection():
        pool.execute("select 1", timeout=0.01)


def slow():
    pool.execute("select pg_sleep(0.5)")
    return where()


def last_record(path):
    found = [record for record in records if record.path == path]
    return found and [found[-1].route, sorted(found[-1].tenants), found[-1].leases, found[-1].held > 0]


OPTIONS = {"pool": pool, "ready_path": "/ready", "on_request": records.append}
