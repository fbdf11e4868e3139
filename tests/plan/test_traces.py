"""A trace as people export it reads like a clean one, or is refused with its line."""

import gzip
import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta, timezone
from random import Random

import pytest

from forebay import ConfigError
from forebay._plan.trace import TraceOptions, read_trace

START = datetime(2027, 3, 12, 23, 59, 58, 125_000, UTC)  # the day's order shows only after midnight
REQUESTS = [
    (START + timedelta(milliseconds=offset), tenant, duration)
    for offset, tenant, duration in [
        (0, "acme", 12.5),
        (250, "Müller, K", 3),
        (250, "007", 1234.5),
        (3000, "acme", 0.25),
    ]
]
EAST = timezone(timedelta(hours=5, minutes=30))


def table(header="time,tenant,duration_ms", time=datetime.isoformat, duration=str, separator=","):
    rows = (
        separator.join([f'"{time(at)}"', f'"{tenant}"', f'"{duration(ms)}"']) for at, tenant, ms in REQUESTS
    )
    return "\n".join([header, *rows]) + "\n"


def lines(record):
    return "".join(json.dumps(record(*request)) + "\n" for request in REQUESTS)


def spelled(form):
    return table(time=lambda at: at.strftime(form))


def millis(at):
    return round(at.timestamp() * 1000)


def german_micros(ms):
    """The first rows, 12.500 and 3.000, do not show which mark is the decimal one."""
    return f"{ms * 1000:,.0f}".replace(",", ".") if 1 < ms < 1000 else f"{ms * 1000:.1f}".replace(".", ",")


def read(planner, content, **options):
    return replace(read_trace(planner.write("trace.csv", content), TraceOptions(**options)), notes=[])


HEADER, *ROWS = table().splitlines()
EXPORTS = {
    "semicolons": table(
        "Time;Tenant;Duration (ms)", duration=lambda ms: str(ms).replace(".", ","), separator=";"
    ),
    "tabs": table("TS\tTENANT_ID\tLATENCY_MS", separator="\t"),
    "thousands": table(duration="{:,.2f}".format),
    "title": "Requests by tenant, over time\n\n" + table(),
    "excel": "\ufeffsep=,\r\n" + table().replace("\n", "\r\n") + ",,\r\n\r\n",
    "unsorted": "\n".join([HEADER, *reversed(ROWS)]),
    "joined files": "\n".join([HEADER, *ROWS[:2], "", HEADER, *ROWS[2:]]),
    "units row": table("time,tenant,duration\n,,(ms)"),
    "gzip": gzip.compress(table().encode()),
    "seconds": table("startedAt,customer,elapsed [s]", duration=lambda ms: ms / 1000),
    "no unit": table("time,tenant,duration", duration=lambda ms: ms / 1000),
    "micros": table("time,org,duration µs", duration=lambda ms: round(ms * 1000)),
    "unit in cell": table("time,tenant,duration", duration="{} ms".format),
    "interval": table(duration=lambda ms: timedelta(milliseconds=ms)),
    "epoch s": table(time=datetime.timestamp),
    "epoch ms": table(time=millis),
    "epoch us": table(time=lambda at: millis(at) * 1000),
    "epoch ns": table(time=lambda at: millis(at) * 1_000_000),
    "offsets": table("time_ms,tenant,duration_ms", time=lambda at: millis(at) - millis(START)),
    "zones": table(time=lambda at: at.astimezone(EAST if at.second else UTC).isoformat()),
    "GMT+": table(
        time=lambda at: at.astimezone(EAST if at.second else UTC).strftime("%a %b %d %Y %X.%f GMT%z (Zone)")
    ),
    "day first": spelled("%d/%m/%Y %H:%M:%S.%f"),
    "month first": spelled("%m/%d/%y %I:%M:%S.%f %p"),
    "dots": spelled("%d.%m.%Y %H:%M:%S,%f"),
    "year first": spelled("%Y/%m/%d %H:%M:%S.%f"),
    "apache": spelled("%d/%b/%Y:%H:%M:%S.%f +0000"),
    "words": spelled("%B %d, %Y at %I:%M:%S.%f %p"),
    "postgresql": spelled("%Y-%m-%d %H:%M:%S.%f UTC"),
    "compact": spelled("%Y%m%d%H%M%S.%f"),
    "date apart": table(
        "date,time,tenant,duration_ms", time=lambda at: at.strftime('%Y-%m-%d","%H:%M:%S.%f')
    ),
    "thousands first": "\n".join(
        ["Time;Tenant;Duration (µs)", *table("", duration=german_micros, separator=";").split("\n")]
    ),
    "german": table(
        "Datum;Uhrzeit;Mandant;Dauer (ms)",
        time=lambda at: at.strftime('%d.%m.%Y";"%H:%M:%S,%f'),
        duration=lambda ms: str(ms).replace(".", ","),
        separator=";",
    ),
    "title like a header": "Account,Acme,Date,today\n\n" + table(),
    "pandas": table("time,tenant,duration", duration=lambda ms: f"0 days 0{timedelta(milliseconds=ms)}"),
    "iso duration": table("time,tenant,duration", duration=lambda ms: f"P0DT0H0M{ms / 1000}S"),
    "go": table(
        time=lambda at: at.strftime("%F %X.%f +0000 UTC m=+0.1"), duration=lambda ms: f"0m{ms / 1000}s"
    ),
    "brackets": spelled("[%d/%b/%Y:%H:%M:%S.%f +0000]"),
    "nulls": table() + f"{START.isoformat()},NULL,1\n{START.isoformat()},\\N,1\n",
    "nginx": lines(
        lambda at, tenant, ms: {
            "time_local": at.strftime("%d/%b/%Y:%X +0000"),
            "msec": f"{at.timestamp():.3f}",
            "http_x_tenant_id": tenant,
            "request_time": ms / 1000,
        }
    ),
    "datadog": lines(
        lambda at, tenant, ms: {
            "attributes": {"timestamp": millis(at), "tenant": {"id": tenant}, "duration_ms": ms}
        }
    ),
    "json": lines(lambda at, tenant, ms: {"Tenant": tenant, "@timestamp": at.isoformat(), "durationMs": ms}),
    "nested json": '{"msg": "started"}\n'
    + lines(lambda at, tenant, ms: {"ts": millis(at), "tenant": {"id": tenant}, "http": {"duration_ms": ms}}),
}


def test_a_clean_trace(planner):
    trace = read(planner, table())
    assert list(trace.times) == [0, 0.25, 0.25, 3]
    assert [trace.names[tenant] for tenant in trace.tenants] == ["acme", "007", "Müller, K", "acme"]
    assert list(trace.holds) == [0.0125, 1.2345, 0.003, 0.00025]


@pytest.mark.parametrize("export", EXPORTS)
def test_an_export_reads_like_the_clean_file(planner, export):
    assert read(planner, EXPORTS[export]) == read(planner, table())


@pytest.mark.parametrize(
    ("content", "line", "mend"),
    [
        ("time,tenant\n1,a\nsoon,b", 3, "2027-01-04T13:26:02.250Z"),
        ("title\n\ntime,tenant\n1,a\n\n,b", 6, "fill it in"),
        ("time,tenant\n2027-01-04,a", 2, "no time of day"),
        ("time,tenant\n13:26:02,a", 2, "no date"),
        ("time,tenant\n2027-02-30 13:26:02,a", 2, "not a date"),
        (f"time,tenant\nJan 4 2027 10:00 1:{'9' * 40},a", 2, "not a date"),
        ("time,tenant\n1e400,a", 2, "out of range"),
        ("time,tenant\n1.799E+12,a", 2, "rounded"),
        ("time,tenant\n01/02/2027 10:00,a\n01/02/2027 10:01,a", 2, "--date-order"),
        ("time,tenant\n13/02/2027 10:00,a\n02/13/2027 10:01,a", 3, "one order"),
        ("time,tenant\n2027-01-04T10:00Z,a\n2027-01-04T10:01,a", 3, "offset"),
        ("time,tenant,duration_ms\n1,a,-4", 2, "from 0 to a day"),
        ("time,tenant,duration_ms\n1,a,fast", 2, "not a number"),
        ("time,tenant,duration_ms\n1,a,4,5", 2, "quotes"),
        ('time,tenant,duration_ms\n1,a,"1,234"', 2, "decimals or thousands"),
        ("time;tenant;duration_ms\n1;a;4\n2;a;1.200", 3, "decimals or thousands"),
        ("time;tenant;duration_s\n1;a;999.000\n2;a;4,5", 2, "out of range"),
        ("date,tenant,time\n2027-01-04T10:00Z,a,0.004", 2, "--time-column"),
        ("time,tenant\n1799933162,a\n0,a\n1799933163,a", 3, "remove the row"),
        ("time,tenant\nDec 31 23:59:58,a\nDec 31 23:59:59,a\nJan 1 00:00:01,a", 4, "full date"),
        ("time,tenant,duration\n1,a,4000000", 2, "--duration-unit"),
        ("time,tenant,duration\n1,a,0\n2,a,0\n3,a,2", None, "--duration-unit"),
        ('time,tenant\n1,"a\n2,b\n3,c', 2, "close its quotes"),
        ("time,user\n1,a", 1, "--tenant-column"),
        ('{"time": 1, "tenant": "a"}\n{"time": 2,', 2, "one whole object a line"),
        ('{"time": 1, "tenant": "a"}\n{"tenant": "a"}', 2, "--time-column"),
        ('{"time": 1, "user": "a"}', 1, "--tenant-column"),
        ('{"time": 1, "tenant": ["a"]}', 1, "a text or a number"),
        ('[{"time": 1, "tenant": "a"}]', 1, "jq -c"),
        ("time,tenant\n1,a".encode("utf-16"), 1, "UTF-8"),
        pytest.param('{"a":' * 100_000, 1, "nested", id="deep"),
        pytest.param("time,tenant\n" + "9" * 1_000_001, 2, "over 1,000,000 characters", id="long"),
        ("time,tenant,duration\n1,a,12\n2,a,30", None, "--duration-unit"),
        ("time,tenant\n46391.5,a\n46391.6,a", None, "time_days"),
        ("time,tenant\n1,a\n1,b", None, "longer period"),
        ("time,tenant\n", None, "no request"),
        ("", None, "empty"),
        pytest.param(gzip.compress(table().encode())[:-20], None, "damaged", id="cut"),
    ],
)
def test_a_mistake_names_its_line_and_mend(planner, content, line, mend):
    with pytest.raises(ConfigError) as caught:
        read(planner, content)
    assert f"trace.csv{f', line {line}' if line else ''}: " in str(caught.value)
    assert mend in str(caught.value)


def test_too_many_requests_are_refused(planner, monkeypatch):
    monkeypatch.setattr("forebay._plan.trace.MOST_REQUESTS", 3)
    with pytest.raises(ConfigError, match="line 5: a trace has at most 3 requests"):
        read(planner, table())


@pytest.mark.parametrize(("order", "days"), [("mdy", 1), ("dmy", 28)])
def test_options_settle_what_the_file_does_not(planner, order, days):
    log = "a,b,c\n01/02/2027 10:00:00,x,20\n01/03/2027 10:00:00,y,40\n"
    columns = "--time-column a --tenant-column B --duration-column c"
    report = planner.json(f"--trace - {columns} --duration-unit ms --date-order {order}", input=log)
    assert report["trace"] == {"requests": 2, "tenants": 2, "seconds": days * 86_400}
    assert report["load"][0]["hold"] == 0.03


def test_whole_seconds_are_spread_alike_in_any_order(planner):
    rows = [f"{1_800_000_000 + index // 50},t{index % 7}" for index in range(200)]
    trace = read(planner, "\n".join(["time,tenant", *rows]))
    Random(0).shuffle(rows)
    assert read(planner, "\n".join(["time,tenant", *rows])) == trace
    assert len(set(trace.times)) == 200
    assert [sum(second <= time < second + 1 for time in trace.times) for second in range(4)] == [50] * 4


def test_what_is_assumed_is_said(planner):
    planner.write("trace.csv", "time,tenant,duration\n1,acme,0.5\n1,Acme,\n2,,0.5\n3,acme,0.5")
    notes = " ".join(planner.json("--trace trace.csv")["simulations"][0]["notes"])
    for said in (
        "1 row without a tenant",
        "read as seconds",
        "whole seconds",
        "two tenants",
        "holds for 500 ms",
    ):
        assert said in notes
