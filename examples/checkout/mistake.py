"""The payment call inside the transaction. It holds a connection throughout, and is not atomic either."""


def checkout(pool, payments, tenant, key, amount):
    with pool.transaction(tenant) as conn:
        new = conn.execute("insert into orders values (%s, %s, 'paid') on conflict do nothing", [key, amount])
        if new.rowcount:
            payments.charge(f"{tenant}/{key}", amount)  # a rollback does not take this back
