"""Exits without closing anything. Prints the time at which its last line ran."""

import asyncio
import contextlib
import time

from tests.contract.programs import blocking

OWNER = "SELECT name FROM owner"
pool, moving, unused = (blocking.build() for _ in range(3))


async def leave_work_behind():
    async def hold():
        async with pool.transaction("b"):
            held.set()
            await asyncio.Future()

    assert (await pool.fetchone(OWNER, tenant="a"))[0] == "a"
    held = asyncio.Event()
    tasks = [asyncio.create_task(hold())]
    await held.wait()
    tasks.append(asyncio.create_task(pool.fetchone(OWNER, tenant="c")))


if blocking.IS_ASYNC:
    asyncio.run(leave_work_behind())
    assert pool.stats().open == 0
    for _ in range(2):  # these loops end with no shutdown of their generators
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            assert loop.run_until_complete(moving.fetchone(OWNER, tenant="a"))[0] == "a"
else:
    assert blocking.value(pool, OWNER) == "a"
    lease = pool.transaction("b")
    blocking.enter(lease)
print(time.time())
