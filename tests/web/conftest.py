import contextlib
import os
import signal
import subprocess
import sys

import pytest

DATABASES = ["web_acme", "web_globex"]


@pytest.fixture(scope="package")
def url(postgres):
    postgres.create_databases(DATABASES)
    yield postgres.url("web_{tenant}")
    postgres.drop_databases(DATABASES)


@pytest.fixture(scope="package")
def launch(url, pytestconfig):
    @contextlib.contextmanager
    def launch(command, **environment):
        process = subprocess.Popen(
            [sys.executable, "-m", *command.split()],
            cwd=pytestconfig.rootpath,
            env={**os.environ, "DATABASE_URL": url, **environment},
            start_new_session=True,
        )
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    return launch
