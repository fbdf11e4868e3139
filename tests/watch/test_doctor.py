import json
import re
import subprocess
import sys

import pytest

from forebay import _examine
from forebay._examine import Examination, Table, Unseen
from forebay._observe.channel import applications
from forebay._observe.finding import Finding
from testbed.waiting import eventually
from tests.watch.conftest import HOSTILE, LEAK, POOL, forebay

KEYS = {"version", "status", "error", "findings", "unseen", "applications", "fleet", "server"}


def doctor(*arguments, timeout="20"):
    result = forebay("doctor", "--json", "--timeout", timeout, *arguments)
    answer = json.loads(result.stdout)
    assert answer.keys() == KEYS
    assert answer["status"] == ("healthy", "findings", "error")[result.exit_code]
    return answer


def test_workers_are_merged_and_applications_are_apart(puppet, tmp_path):
    shop = [puppet(POOL, "shop", "--password=hunter2") for _ in range(2)]
    puppet(POOL, "shop", "--password=hunter2", cwd=tmp_path)
    puppet(POOL, "mail", env={"FOREBAY_SERVICE": "mail"})
    shop[0]("lease = pool.connection('acme'); conn = lease.__enter__()")
    answer = doctor()
    assert (answer["status"], answer["findings"]) == ("healthy", [])
    assert sorted(each["name"] for each in answer["applications"]) == ["mail", "puppet.py", "puppet.py"]
    (merged,) = [each for each in answer["applications"] if len(each["processes"]) == 2]
    assert {each["pid"] for each in merged["processes"]} == {each.pid for each in shop}
    (pool,) = merged["pools"]
    assert (pool["max_connections"], pool["in_use"], pool["idle"], pool["recent"]["leases"]) == (10, 1, 1, 2)
    text = forebay("doctor", "--timeout=20")
    assert text.exit_code == 0
    assert "1 of 10 in use" in text.stdout
    assert "hunter2" not in text.stdout + json.dumps(answer)


def test_a_finding_exits_with_1_and_its_text_stays_text(puppet):
    puppet(POOL + LEAK, env={"FOREBAY_SERVICE": HOSTILE})
    (finding,) = eventually(lambda: doctor()["findings"])
    assert (finding["code"], finding["application"], finding["pool"]) == ("leak", HOSTILE, "db")
    result = forebay("doctor", "--timeout=20", env={"COLUMNS": "40"})
    assert result.exit_code == 1
    assert "Remedy:" in result.stdout
    assert "[bold]" in result.stdout
    assert all(line.isprintable() and len(line) <= 40 for line in result.stdout.split("\n"))


def test_a_finding_of_one_worker_is_not_lost_among_the_healthy(puppet, monkeypatch):
    def diagnose(report):
        return [Finding("full", "All are in use.", "", "")] * (report.gauges.in_use == report.gauges.idle + 1)

    monkeypatch.setattr(applications, "diagnose", diagnose)
    puppet()
    busy = puppet(POOL + "; lease = pool.connection('acme'); conn = lease.__enter__()")
    assert [each["summary"] for each in doctor()["findings"]] == [f"In process {busy.pid}: All are in use."]


def test_nothing_to_examine_exits_with_2(monkeypatch):
    assert "Found no forebay pool" in doctor()["error"]
    monkeypatch.setenv("FOREBAY_CHANNEL", "off")
    result = forebay("doctor")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "FOREBAY_CHANNEL" in result.stderr


def test_a_frozen_process_is_named(puppet):
    frozen = puppet()
    frozen.freeze()
    answer = doctor(timeout="0.1")
    assert answer["status"] == "error"
    assert str(frozen.pid) in answer["findings"][0]["summary"]
    puppet()
    answer = eventually(lambda: (each := doctor(timeout="0.2"))["applications"] and each)
    assert (answer["status"], [each["code"] for each in answer["findings"]]) == (
        "findings",
        ["not-answering"],
    )


def test_answers_that_cannot_be_read_are_said_to_be_unseen(puppet):
    app = puppet(POOL + "; from forebay._observe import channel; real = channel.snapshot()")
    for change in ("{'format': 2}", "{'process': None}", "{'pools': [{'version': 1}]}"):
        app(f"channel.snapshot = lambda: real | {change}")
        answer = doctor()
        assert answer["status"] == "error"
        assert str(app.pid) in answer["unseen"][0]["what"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["nonsense://app:hunter2@db"],
        ["host=db", "password=hunter2"],
        ["postgresql://app:hunter2@db", "--fleet"],
        ["--fleet", "nonsense://:hunter2@cache"],
        ["--timeout", "nan"],
    ],
)
@pytest.mark.parametrize("command", ["doctor", "top"])
def test_bad_input_exits_with_2_and_repeats_no_password(command, arguments):
    result = forebay(command, *arguments)
    assert result.exit_code == 2
    assert result.stderr
    assert "hunter2" not in result.output


@pytest.mark.parametrize("columns", ["120", "40"])
def test_a_server_has_the_same_shape_and_its_statements_are_whole(postgres, columns):
    arguments = postgres.url("postgres"), "--seconds=0.01"
    answer = doctor(*arguments)
    assert answer["server"]["product"].startswith("PostgreSQL")
    statements = [line for advice in answer["server"]["advice"] for line in advice["statements"]]
    lines = forebay("doctor", *arguments, env={"COLUMNS": columns}).stdout.splitlines()
    assert {line.strip() for line in lines} & set(statements)


def test_a_servers_text_has_one_census_and_no_empty_table_and_owns_up_to_blind_spots(monkeypatch):
    tables = [
        Table("Pools", ("database", "user"), []),
        Table("Connections by user", ("user", "connections"), [("app", 7)], omitted=3),
        Table("Connections by client", ("client", "connections"), [("web1", 9)]),
    ]
    found = Examination("PostgreSQL 18", "db:5432", 2.0, tables, unseen=[Unseen("Much", "Ask.")])
    monkeypatch.setattr(_examine, "examine", lambda url, seconds: found)
    lines = [" ".join(line.split()) for line in forebay("doctor", "postgresql://db").stdout.splitlines()]
    assert [line for line in lines if line.strip("─-")][1:] == [
        *("Connections", "by connections", "user app 7", "and 3 more", "client web1 9"),
        *("Not seen", "Much. Ask.", "No findings in what could be seen."),
    ]


def test_a_fleet_that_holds_more_than_its_lowered_budget(puppet, tmp_path):
    env = {"FOREBAY_FLEET_URL": f"file://{tmp_path}", "FOREBAY_FLEET_MAX_CONNECTIONS": "4"}
    old = puppet(env=env)
    old("leases = [pool.connection('acme') for _ in range(4)]; held = [each.__enter__() for each in leases]")
    puppet("pass", env=env | {"FOREBAY_FLEET_MAX_CONNECTIONS": "2"}).send(
        POOL.replace("name=", "acquire_timeout=60, name=")
    )

    def figures():
        findings = doctor("--fleet", env["FOREBAY_FLEET_URL"])["findings"]
        return [each["figures"] for each in findings if each["code"] == "fleet-over-budget"]

    assert eventually(figures) == [{"held": 4, "max_connections": 2}]
    old("for each in leases: each.__exit__(None, None, None)")
    eventually(lambda: not figures())


def test_a_fleet_is_seen_through_its_coordinator_alone(puppet, valkey, namespace):
    fleet = {"URL": valkey.url(), "NAME": namespace, "MAX_CONNECTIONS": "8"}
    env = {"FOREBAY_CHANNEL": "off"} | {f"FOREBAY_FLEET_{name}": value for name, value in fleet.items()}
    members = [puppet(env=env), puppet(env=env)]
    arguments = "--fleet", valkey.url(), "--fleet-name", namespace
    answer = doctor(*arguments)
    assert (answer["fleet"]["limit"], answer["findings"]) == (8, [])
    assert {each["pid"] for each in answer["fleet"]["members"]} == {each.pid for each in members}
    assert [pool["processes"] for each in answer["applications"] for pool in each["pools"]] == [2]
    for shown in (forebay("top", "--timeout=20", *arguments), forebay("doctor", "--timeout=20", env=env)):
        assert re.search("of 8 slots held by 2 members.*demand", shown.stdout, re.DOTALL)
    puppet(env=env | {"FOREBAY_FLEET_MAX_CONNECTIONS": "9"})
    assert [each["code"] for each in doctor(*arguments)["findings"]] == ["fleet-disagrees"]
    assert "no members" in doctor("--fleet", valkey.url(), "--fleet-name", f"not-{namespace}")["error"]


def test_the_commands_load_nothing_heavy_for_help():
    code = "import sys, forebay._cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"rich", "prometheus_client", "forebay._cli.views.scene"} & set(loaded)
