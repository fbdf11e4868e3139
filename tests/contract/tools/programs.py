"""What the tests run in other processes. `root` is the directory of the tenants' files."""

import asyncio
import os
import signal
import sys
import threading
from pathlib import Path

import forebay

TENANTS = "abcdef"


def say(*words):
    os.write(1, f"{' '.join(map(str, words))}\n".encode())


def crash_in_a_sweep(root):
    def visit(tenant):
        if tenant == "d":
            os.kill(os.getpid(), signal.SIGKILL)

    pool = forebay.Pool(f"sqlite:///{root}/{{tenant}}.db")
    pool.each_tenant(visit, list(TENANTS), checkpoint=f"{root}/job", concurrency=1)


def interrupt_a_sweep(root):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    pool = forebay.Pool(f"sqlite:///{root}/{{tenant}}.db")

    def visit(tenant):
        with pool.connection():
            os.kill(os.getpid(), signal.SIGINT)
            threading.Event().wait(0.2)
        say("finished", tenant)

    try:
        pool.each_tenant(visit, list(TENANTS), checkpoint=f"{root}/job", concurrency=1)
    except KeyboardInterrupt:
        say("interrupted", pool.stats().in_use)


def race_in_an_index(root, store, name):
    """Forks with the store open. All search for one key, and claim the same twenty."""
    pool = forebay.Pool(f"sqlite:///{root}/{{tenant}}.db")

    def tenants():
        say("search")
        threading.Event().wait(0.1)
        return list(TENANTS)

    def probe(tenant, key):
        return pool.fetchone("SELECT id FROM item WHERE id = ?", [key])

    index = pool.owner_index(name, probe, tenants, store=store)
    index.claim("before the fork", "a")
    children = []
    for tenant in "abc":
        if pid := os.fork():
            children.append(pid)
            continue
        say("found", index.find(7).tenant)
        for key in range(100, 120):
            try:
                index.claim(key, tenant)
                say("won", key)
            except forebay.OwnerConflict:
                pass
        os._exit(0)
    sys.exit(any(os.waitpid(pid, 0)[1] for pid in children))


def serve_through_a_directory(root, url, name, kind):
    """For each line read, says where the tenant `t` lives. A forked child does, after its parent has."""

    def lookup(tenant):
        return f"sqlite:///{root}/{Path(root, 'home').read_text()}.db"

    pool = getattr(forebay, kind)(lookup, directory=forebay.Directory(url, name=name))

    async def home():
        row = pool.fetchone("SELECT name FROM owner", tenant="t")
        return (await row if kind == "AsyncPool" else row)[0]

    async def serve():
        while await asyncio.to_thread(sys.stdin.readline):
            say(await home())

    asyncio.run(home())
    if pid := os.fork():
        os.waitpid(pid, 0)
    else:
        asyncio.run(serve())
        os._exit(0)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
