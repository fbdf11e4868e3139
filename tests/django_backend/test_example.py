"""The shop, started as its README says."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest

pytest.importorskip("django")


@pytest.mark.usefixtures("postgres")  # skips where no server is installed
@pytest.mark.parametrize("options", [[], ["--preload", "--workers=2"]], ids=["threads", "preload"])
def test_the_shop_under_gunicorn(options):
    command = [sys.executable, "-m", "examples.django_shop", "--bind=127.0.0.1:0", *options]

    def ask(tenant, form=None):
        headers = {"x-tenant": tenant, "content-type": "application/x-www-form-urlencoded"}
        with closing(HTTPConnection("127.0.0.1", port, timeout=20)) as client:
            client.request("POST" if form else "GET", "/orders", form, headers)
            response = client.getresponse()
            return response.status, json.load(response)

    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stderr=subprocess.PIPE, text=True) as shop:
        try:
            log = ""
            while not (listening := re.search(r"Listening at: \S+:(\d+)", log)):
                log += (line := shop.stderr.readline())
                assert line, log
            port = int(listening[1])
            with ThreadPoolExecutor(16) as threads:
                names = ["acme", "globex"] * 16
                answers = threads.map(lambda name: ask(name, f"product=anvil&customer={name}"), names)
                assert {status for status, _ in answers} == {201}
            for name in ("acme", "globex"):
                assert ask(name) == (200, {"paid": [name] * 16})
            assert ask("nobody")[0] == 404
        finally:
            shop.terminate()
            shop.communicate()
