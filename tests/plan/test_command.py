"""The plan file's mistakes, the two reports, and the page in the docs."""

import re
import shlex
from html.parser import HTMLParser
from pathlib import Path

import pytest

from forebay._plan import plan_file
from forebay._plan.libraries import LIBRARIES

pytestmark = pytest.mark.usefixtures("short_simulations")

PAGE = (Path(__file__).parents[2] / "docs" / "plan.md").read_text(encoding="utf-8")
API = '[[service]]\nname = "api"\npool = "forebay"\n'
HOSTILE = "<script>alert(1)</script>[bold]\x1b[2J{{7*7}}"


def block(language):
    return re.search(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)[1]


@pytest.mark.parametrize(
    ("toml", "line", "mend"),
    [
        (API + "replicsa = 2", 4, "did you mean replicas?"),
        (API + API.replace("api", "b") + "\nprocesses = 0", 8, "from 1 to 10,000"),
        (API + "replicas = true", 4, "whole number"),
        (API + "size = 1.5", 4, "whole number"),
        (API + "size = 5\nmax_connections = 6", 5, "keep one"),
        (API + "overflow = 3", 4, "does not apply to forebay"),
        (API + "replicas = 4\nmax_replicas = 2", 5, "raise it to 4"),
        (API + "size = 3\ncentral = 3", 5, "leaves none for tenants"),
        (API + 'fleet = "main"', 4, "add a [[fleet]]"),
        (API + 'fleet = "mian"\n[[fleet]]\nname = "main"\nmax_connections = 9', 4, "did you mean main?"),
        (API + "[[fleet]]\nmax_connections = 9", 5, "no service uses"),
        (API + "[[other]]", 4, "lacks connections"),
        (API + API, 5, "its own name"),
        (API.replace("forebay", "sqlalchemi"), 3, "did you mean sqlalchemy?"),
        (API.replace("forebay", "pymongo") + '[database]\nengine = "mysql"', 3, "set engine to mongodb"),
        (API.replace('"forebay"', "forebay"), 3, "quotes"),
        ('[[service]]\nname = "api"', 1, "lacks pool"),
        (API + "[databse]", 4, "did you mean database?"),
        (API + "[database]\nmax_connections = 3", 5, "raise max_connections"),
        (API + "[traffic]\nrate = 5", 5, 'hold = "5ms"'),
        (API + "[traffic]\nrate = nan", 5, "a number"),
        (API + '[traffic]\nhold = "5 parsecs"', 5, '"50ms"'),
        (API + "[traffic]\nhold = 5ms", 5, "quotes"),
        ("cores = 4\n" + API, 1, "move it under [database]"),
        ("version = 2\n" + API, 1, "version = 1"),
        ("database = { cores = 0 }\n" + API, 1, "whole number"),
        (API.encode() + b"# caf\xe9", 4, "UTF-8"),
    ],
)
def test_a_mistake_names_its_line_and_mend(planner, toml, line, mend):
    message = planner.error(toml=toml)
    assert f"plan.toml, line {line}: " in message
    assert mend in message


@pytest.mark.parametrize(
    ("flags", "toml", "message"),
    [
        ("--replicas many", None, "--replicas: "),
        ("--replicas many", API + "replicas = 2", "--replicas: "),
        ("--trace absent.csv", None, "absent.csv: No such file"),
        ("--trace requests.csv --rate 5 --hold 5ms", API, "not both"),
        ("--html absent/plan.html", API, "No such file"),
        ("--html plan.toml", API, "input files"),
        ("", "", "no service"),
        pytest.param("", "#" * 1_000_001, "over 1,000,000 bytes", id="large"),
        pytest.param("", "a = " + "[" * 50_000, "nested too deeply", id="deep"),
        pytest.param("", API * 201, "at most 200", id="many"),
    ],
)
def test_other_bad_input(planner, flags, toml, message):
    assert message in planner.error(flags, toml)


@pytest.mark.parametrize("ending", ["\r\n", "\r"])
def test_a_plan_file_as_editors_save_it(planner, ending):
    saved = "\ufeff" + (API + "Max-Replicas = 3").replace("\n", ending)
    assert planner.json(toml=saved) == planner.json(toml=API + "max_replicas = 3")


def test_a_flag_replaces_the_value_of_the_service_with_the_traffic(planner):
    report = planner.json("--size 7", API + API.replace("api", "web") + '[traffic]\nservice = "web"')
    assert [each["per_process"] for each in report["services"]] == [10, 7]


def test_a_rate_flag_replaces_the_files_trace(planner):
    report = planner.json("--rate 500 --no-simulation", API + '[traffic]\ntrace = "absent.csv"\nhold = "5ms"')
    assert report["load"][0]["busy"] == 2.5


def test_a_trace_in_the_place_of_a_plan(planner):
    planner.write("requests.CSV", block("csv"))
    assert "give a trace with --trace" in planner.error("requests.CSV")


class Elements(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_users_text_stays_text_and_the_page_stands_alone(planner):
    toml = API.replace("api", HOSTILE.replace("\x1b", "\\u001b"))
    shown = planner.run("--rate 50 --hold 5ms --html plan.html", toml).stdout
    assert "[bold]\\x1b[2J" in shown
    assert "\x1b" not in shown
    page = Elements(Path("plan.html").read_text(encoding="utf-8"))
    assert "script" not in page.tags
    assert HOSTILE.replace("\x1b", "\\x1b") in page.text
    assert page.links == ["data:,"]
    assert "url(" not in page.text
    assert page.tags.count("svg") == 2


@pytest.mark.parametrize(
    "flags", ["--pool go", "--pool go --rate 9 --hold 1", "--replicas 0 --rate 9 --hold 1"]
)
def test_reports_of_no_limit_and_of_no_replica(planner, flags):
    assert "Recommendations" in planner.run(f"{flags} --html plan.html").stdout
    assert not re.search(r"\b(inf|nan)\b", Path("plan.html").read_text(encoding="utf-8"))


def test_the_example_in_the_docs(planner):
    report = planner.json(toml=block("toml"))
    assert (
        "holds {total} connections in the steady state and {peak} at the peak, of {usable}".format(**report)
        in PAGE
    )
    assert sum(part["total"] for part in report["parts"]) == report["total"]


def test_the_commands_in_the_docs(planner):
    planner.write("plan.toml", block("toml"))
    planner.write("requests.csv", block("csv"))
    commands = [" ".join(shlex.split(line, comments=True)[2:]) for line in block("sh").splitlines()]
    first, second, stated, traced = (
        planner.json(command + " --no-simulation" * ("--rate" in command)) for command in commands
    )
    assert (first["total"], first["peak"], second["load"][0]["capacity"]) == (60, 120, 44)
    assert (stated["load"][0]["busy"], traced["simulations"][0]["sticky"]["cold_connects"]) == (2.5, 2)


def test_the_docs_name_every_key_and_kind():
    keys = [key for kind in (plan_file._TABLES | plan_file._LISTS).values() for key in plan_file._keys(kind)]
    assert [name for name in (*keys, *LIBRARIES) if f"`{name}`" not in PAGE] == []


def test_a_name_cannot_reverse_the_pages_figures(planner):
    planner.run("--html plan.html", API.replace("api", "a\\u202e\\u001b"))
    page = (planner.directory / "plan.html").read_text("utf-8")
    assert "a\\u202e\\x1b" in page
    assert not {"\u202e", "\x1b"} & set(page)
