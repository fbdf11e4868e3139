"""Sends one rush of customers through each checkout, on a throw-away PostgreSQL."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import forebay
import testbed
from examples.checkout import cure, mistake, shop

TENANTS, CUSTOMERS, PAYMENT_SECONDS = ["acme", "globex"], 32, 0.3


def rush(title, buy, pool):
    started = time.monotonic()
    with ThreadPoolExecutor(CUSTOMERS) as threads:
        visits = [threads.submit(buy, TENANTS[n % 2], f"{title}-{n}") for n in range(CUSTOMERS)]
    errors = [visit.exception() for visit in visits if visit.exception()]
    paid = "select count(*) from orders where status = 'paid' and starts_with(key, %s)"
    count = sum(pool.fetchone(paid, [title], tenant=tenant)[0] for tenant in TENANTS)
    print(f"{title}: {count} of {CUSTOMERS} paid in {time.monotonic() - started:.1f} s")
    if errors:
        print(f"{len(errors)} failed, the first with:\n{errors[0]}\n")


def main():
    with testbed.Postgres() as server, tempfile.TemporaryDirectory() as directory:
        server.create_databases(TENANTS, shop.TENANT_TABLES)
        server.create_databases(["central"], shop.CENTRAL_TABLES)
        payments = shop.Payments(f"{directory}/charges.db", PAYMENT_SECONDS)
        limits = {"max_connections": 5, "acquire_timeout": 1.5}
        with forebay.Pool(server.url("{tenant}"), central=server.url("central"), **limits) as pool:

            def cured(tenant, key):
                cure.checkout(pool, tenant, key, 100)
                cure.relay(pool, payments)  # in production, a worker of its own

            rush("mistake", lambda tenant, key: mistake.checkout(pool, payments, tenant, key, 100), pool)
            rush("cure", cured, pool)


if __name__ == "__main__":
    main()
