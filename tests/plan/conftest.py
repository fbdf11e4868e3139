import json

import pytest
from click.testing import CliRunner

from forebay._cli.plan import plan as command


class Planner:
    def __init__(self, directory):
        self.directory = directory

    def write(self, name, content):
        path = self.directory / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    def run(self, flags="", toml=None, **details):
        file = [self.write("plan.toml", toml)] if toml is not None else []
        return CliRunner().invoke(command, [*file, *flags.split()], catch_exceptions=False, **details)

    def json(self, flags="", toml=None, **details):
        result = self.run(f"{flags} --json", toml, **details)
        assert result.exit_code < 2, result.output
        report = json.loads(result.stdout, parse_constant=pytest.fail)
        assert result.exit_code == (0 if report["fits"] else 1)
        return report

    def error(self, flags="", toml=None):
        result = self.run(flags, toml)
        assert (result.exit_code, result.stdout) == (2, "")
        return result.stderr


@pytest.fixture
def planner(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Planner(tmp_path)


@pytest.fixture
def short_simulations(monkeypatch):
    for name, requests in (("_SHORTEST", 800), ("_USUAL", 1600), ("_LONGEST", 4000)):
        monkeypatch.setattr(f"forebay._plan.search.{name}", requests)
    monkeypatch.setattr("forebay._plan.workload._STATED_REQUESTS", 6000)
