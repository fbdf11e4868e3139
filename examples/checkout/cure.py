"""A pending order, an idempotency key and an outbox. No connection is held during the payment call.

The outbox commits with the order, in the tenant's database. A note in the central table `due` tells the
relay where to look, so it visits no tenant without work. The note commits first: a crash can leave a note
without an order, which is harmless, but never an order without a note.
"""

import logging

# Makes the relay wait for a checkout that has written its note and has yet to commit.
LOCK = "select pg_advisory_xact_lock(hashtextextended(%s, 0))"
CLAIM = """
    update due set retry_at = now() + %s * interval '1 second'
    where id = (select id from due where retry_at <= now() order by id limit 1 for update skip locked)
    returning id, tenant, key
"""


def checkout(pool, tenant, key, amount):
    """The client chooses `key`, and sends the same one when it tries again."""
    with pool.transaction(tenant) as conn:
        conn.execute(LOCK, [key])
        new = conn.execute(
            "insert into orders values (%s, %s, 'pending') on conflict do nothing", [key, amount]
        )
        if new.rowcount:
            conn.execute("insert into outbox values (%s)", [key])
            with pool.central() as central:  # it has slots of its own, so this cannot deadlock
                central.execute("insert into due (tenant, key) values (%s, %s)", [tenant, key])


def relay(pool, payments, retry_after=60):
    """Settle what is due. Any number may run at once; a dead one's note is due again after `retry_after`."""
    while True:
        with pool.central() as central:
            note = central.execute(CLAIM, [retry_after]).fetchone()
        if note is None:
            return
        number, tenant, key = note
        try:
            settle(pool, payments, tenant, key)
        except Exception:
            logging.getLogger(__name__).exception("order %r of %r will be tried again", key, tenant)
            continue
        with pool.central() as central:
            central.execute("delete from due where id = %s", [number])


def settle(pool, payments, tenant, key):
    with pool.transaction(tenant) as conn:
        conn.execute(LOCK, [key])
        order = conn.execute(
            "select amount from outbox join orders using (key) where key = %s", [key]
        ).fetchone()
    if order is not None:
        payments.charge(f"{tenant}/{key}", order[0], idempotency_key=f"{tenant}/{key}")
        with pool.transaction(tenant) as conn:
            conn.execute("update orders set status = 'paid' where key = %s", [key])
            conn.execute("delete from outbox where key = %s", [key])
