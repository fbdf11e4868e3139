"""What a newcomer meets first: links, install commands, help, and the first mistakes."""

import re
import shlex
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from click.testing import CliRunner
from packaging.requirements import Requirement

import forebay
from forebay._cli import main
from forebay._cli.views.wording import use_now
from forebay._drivers import adapter
from forebay._extras import how_to_install
from forebay._observe.report import Limits, Report

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md")])
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", prose(page)))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_anchors_resolve(page):
    broken = []
    for path, anchor in links(page):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append((path, anchor))
    assert broken == []


def test_the_readme_links_every_page():
    linked = {ROOT / path for path, _ in links(ROOT / "README.md")}
    assert set(ROOT.glob("docs/*.md")) <= linked


def test_nothing_installs_forebay_by_its_name_alone():
    by_name = re.compile(r"forebay\[[^\]]+\](?! @)|install '?forebay\b(?!\[)")
    files = [*PAGES, *ROOT.glob("src/**/*.py"), *ROOT.glob("examples/**/*.py")]
    assert [str(file) for file in files if by_name.search(file.read_text())] == []


@pytest.mark.parametrize("extra", ["psycopg", "mysql", "mongodb", "redis"])
def test_an_install_command_names_the_extras_own_packages(extra):
    pip, install, *packages = shlex.split(how_to_install(extra))
    assert (pip, install) == ("pip", "install")
    assert set(map(Requirement, packages)) == set(map(Requirement, PROJECT["optional-dependencies"][extra]))


def test_a_copy_without_metadata_points_to_a_clone(monkeypatch):
    def absent(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "requires", absent)
    assert how_to_install("redis").endswith("pip install '.[redis]'")


@pytest.mark.parametrize("version", ["3.2.13", "2.9"])
def test_an_outdated_driver_is_named(monkeypatch, version):
    adapter.cache_clear()
    monkeypatch.setattr(metadata, "version", lambda _: version)
    with pytest.raises(forebay.ConfigError, match=f"{version} is installed: pip install 'psycopg"):
        forebay.Pool("postgresql://127.0.0.1:1/app")


@pytest.mark.parametrize(("fleet", "shown"), [(0, 12), (3, 3), (90, 12)])
def test_a_fleets_workers_are_shown_no_more_than_its_budget(fleet, shown):
    assert f"0 of {shown} in use" in use_now(Report(budget=12, limits=Limits(fleet=fleet)))


def test_doctor_leaves_a_command_on_one_line(monkeypatch):
    message = f"this URL needs the pymysql driver, which cannot be imported: {how_to_install('mysql')}"

    def refuse(*_):
        raise forebay.ConfigError(message)

    monkeypatch.setattr("forebay._examine.examine", refuse)
    assert CliRunner().invoke(main, ["doctor", "mysql://127.0.0.1:1/app"]).stderr == f"{message}\n"


def test_help_cuts_no_summary_short():
    commands = CliRunner().invoke(main, ["--help"], terminal_width=78).output.partition("Commands:")[2]
    assert "plan" in commands
    assert "..." not in commands


def test_the_version():
    assert forebay.__version__ == PROJECT["version"]


@pytest.mark.parametrize("kind", [forebay.Pool, forebay.AsyncPool])
@pytest.mark.parametrize("method", ["execute", "cursor"])
def test_a_lease_taken_for_its_connection_names_the_block(kind, method, tmp_path):
    lease = kind(f"sqlite:///{tmp_path}/app.db").connection()
    with pytest.raises(AttributeError, match="with pool.connection"):
        getattr(lease, method)


def test_provision_says_that_it_is_for_mongodb(tmp_path):
    with forebay.Pool(f"sqlite:///{tmp_path}/{{tenant}}.db") as pool:
        with pytest.raises(forebay.ConfigError, match="for MongoDB"):
            pool.provision("new")


async def test_a_tenant_and_a_lease_share_one_async_with(tmp_path):
    (tmp_path / "acme.db").touch()
    async with forebay.AsyncPool(f"sqlite:///{tmp_path}/{{tenant}}.db") as pool:
        async with forebay.tenant("acme"), pool.connection() as conn:
            ((_, _, file),) = await conn.execute_fetchall("pragma database_list")
        assert (Path(file).name, forebay.current_tenant()) == ("acme.db", None)
