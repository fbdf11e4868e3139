import asyncio
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from testbed.server import free_port


@pytest.fixture(params=["sqlite", "postgresql+asyncpg"])
def shop(request):
    port = free_port()
    command = [sys.executable, "-m", "examples.fastapi_shop", "--port", str(port)]
    if request.param != "sqlite":
        server = request.getfixturevalue("postgres")
        server.create_databases(["shop_acme", "shop_globex"])
        request.addfinalizer(lambda: server.drop_databases(["shop_acme", "shop_globex"]))
        command += ["--url", server.url("shop_{tenant}", scheme=request.param)]
    root = Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("Uvicorn running" in line for line in process.stderr)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


async def test_each_tenant_sees_only_its_own_orders(shop):
    async with httpx.AsyncClient(base_url=shop, trust_env=False, timeout=20) as client:

        def order(tenant):
            return client.post("/orders", json={"item": tenant, "cents": 5}, headers={"x-tenant": tenant})

        placed = await asyncio.gather(*map(order, ["acme", "globex"] * 15))
        assert {response.status_code for response in placed} == {201}
        for tenant in ("acme", "globex"):
            headers = {"x-tenant": tenant}
            orders = (await client.get("/orders", headers=headers)).json()
            assert [found["item"] for found in orders] == [tenant] * 15
            assert (await client.get("/orders/1", headers=headers)).json()["item"] == tenant
        assert (await order("nobody")).status_code == 404
        assert (await client.get("/orders")).status_code == 400
