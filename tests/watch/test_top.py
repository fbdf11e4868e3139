import fcntl
import os
import pty
import select
import signal
import struct
import termios
from dataclasses import replace

import pytest
from rich.console import Console

from forebay._cli.text import literal
from forebay._cli.views import frame
from forebay._cli.views.scene import Source, look
from forebay._cli.views.terminal import Screen
from forebay._observe.finding import printable
from forebay._observe.histogram import Histogram
from forebay._observe.report import Usage
from tests.watch.conftest import HOSTILE, POOL, forebay

HERE = Source(None, None, 20)
NAMES = ["[bold]:smile:x", "租户" * 10, "x" * 60]
BUSY = f"""
import forebay
pool = forebay.Pool(lambda tenant: forebay.Target(URL.replace("{{tenant}}", "acme")), name="[/db]")
for tenant in {NAMES!r}:
    pool.execute("select 1", tenant=tenant)
leases = [pool.connection(tenant) for tenant in {NAMES!r}]
held = [lease.__enter__() for lease in leases]
"""


def test_users_text_stays_text():
    assert printable("a\x1b[2J\x9b\r\n\u202e\udcff é租") == r"a\x1b[2J\x9b\r\n\u202e\udcff é租"
    assert printable("a\nb\r") == "a\\nb\\r"
    assert literal("[red]:smile:").plain == "[red]:smile:"


def test_a_screen_fits_every_size_with_hostile_names(puppet):
    puppet(BUSY, env={"FOREBAY_SERVICE": HOSTILE})
    puppet(POOL, env={"FOREBAY_SERVICE": "zoo"})
    screen = Screen()
    screen.update(look(HERE))
    for width, height in [(200, 60), (120, 40), (80, 24), (60, 24), (40, 24), (20, 5), (1, 1)]:
        lines = screen.draw(Console(), width, height)
        assert len(lines) <= height
        assert all(line.plain.isprintable() for line in lines)
        if width >= 40:
            assert all(line.cell_len <= width or line.style == "red" for line in lines)
            text = "\n".join(line.plain for line in lines)
            for part in (
                "3 of 10 in use",
                "0 waiting",
                "wait p99",
                "tenant",
                "call site",
                "held now: 3",
                "租",
            ):
                assert part in text, (width, text)
    screen.move(1)
    assert any("zoo, pool db" in line.plain for line in screen.draw(Console(), 80, 24))


def test_the_chart_shows_each_interval_and_not_the_past(puppet):
    puppet()
    scene, screen = look(HERE), Screen()
    (application,) = scene.applications
    (process,), (report,) = application.processes, application.processes[0].reports
    waits = []
    for more in ([2.0] * 10, [0.01] * 10, [], [1.0]):
        waits += more
        total = replace(report.total, wait=Histogram.of(waits))
        application.processes[0] = replace(process, reports=(replace(report, total=total),))
        screen.update(scene)
    ((_, *later),) = screen._history.waits.values()
    assert later == [pytest.approx(0.01, rel=0.1), None, pytest.approx(1.0, rel=0.1)]


def test_a_lease_that_never_ends_has_its_share_and_failed_waits_make_no_mean(puppet):
    puppet(POOL + "; lease = pool.connection('globex'); conn = lease.__enter__()")
    scene = look(HERE)
    (patient,) = scene.patients
    tenants = Usage("acme", leases=2, held=1.0, in_database=0.5, waited=10.0), Usage("initech", waited=4.0)
    report = replace(
        patient.report,
        window=30.0,
        recent=replace(patient.report.recent, tenants=tenants),
        holders=(replace(patient.report.holders[0], held=3.0),),
    )
    lines = [line.plain.split() for line in frame.detail(scene, replace(patient, report=report), (), 80, 40)]
    start = lines.index(["tenant", "share", "hold", "waited", "in", "db", "leases"])
    assert [" ".join(line) for line in lines[start + 1 : start + 4]] == [
        "globex 75% - 0 ms - 0",
        "acme 25% 500 ms 10.0 s 250 ms 2",
        "initech 0% - 4.0 s - 0",
    ]


def test_without_a_terminal_it_prints_once(puppet):
    assert forebay("top").exit_code == 2
    puppet(BUSY)
    result = forebay("top", "--timeout=20")
    assert result.exit_code == 0
    assert "held now: 3" in result.stdout
    assert "\x1b" not in result.stdout


@pytest.mark.parametrize("end", ["q", signal.SIGINT, signal.SIGTERM])
def test_it_waits_for_pools_follows_the_size_and_restores_the_terminal(launch, puppet, end):
    def resize(columns):
        fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))

    def expect(text):
        seen = b""
        while text.encode() not in seen:
            assert select.select([ours], [], [], 30)[0], seen
            seen += os.read(ours, 65536)

    ours, theirs = pty.openpty()
    resize(80)
    before, env = termios.tcgetattr(theirs), {"TERM": "xterm", "COLUMNS": "", "LINES": ""}
    top = launch("-m", "forebay", "top", "--interval=0.1", stdin=theirs, stdout=theirs, env=env)
    expect("Found no forebay pool")
    if end == "q":
        puppet()
        expect("of 5 in use")
        resize(40)
        expect("forebay top" + "q quit".rjust(29))
        os.write(ours, b"q")
    else:
        top.send_signal(end)
    expect("\x1b[?1049l")  # back from the alternate screen
    assert top.wait() == 0
    assert termios.tcgetattr(theirs) == before
    os.close(ours)
    os.close(theirs)
