import fcntl
import http.client
import os
import re
import signal
import socket
import subprocess
from dataclasses import replace

import pytest
from prometheus_client.parser import text_string_to_metric_families

import forebay
from forebay._observe import channel
from forebay._observe.channel import books
from forebay._observe.channel.books import SharedBook
from forebay._observe.channel.processes import is_alive
from forebay.prometheus import Collector
from testbed.programs import find_program
from testbed.waiting import eventually
from tests.watch.conftest import HERE, LEAK, POOL, QUERY

ROOT = HERE.parents[1]
LEASES = "forebay_hold_seconds_count", "db"
SCRAPER = """
import prometheus_client
from forebay.prometheus import Collector
def scrape(**options):
    registry = prometheus_client.CollectorRegistry()
    registry.register(Collector(**{"timeout": 20, **options}))
    return prometheus_client.generate_latest(registry).decode()
"""
WORKER = """
import multiprocessing, signal
def work(ready, stay):
    for _ in range(10):
        pool.execute("select 1", tenant="acme")
    ready.set()
    if stay:
        signal.pause()
def hire(stay):
    context = multiprocessing.get_context("fork")
    worker = context.Process(target=work, args=(ready := context.Event(), stay), daemon=True)
    worker.start()
    ready.wait() if stay else worker.join()
    return worker
"""


def parsed(text):
    """Values by name, then by the values of their labels, `pool` first."""
    return {
        (
            sample.name,
            *sorted(sample.labels.values(), key=lambda v: v != sample.labels.get("pool")),
        ): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def scraped(app, options=""):
    return parsed(app(f"result = scrape({options})"))


class Gunicorn:
    program = "gunicorn", "tests.watch.served", "--no-control-socket", "--bind=fd://{}"

    def __init__(self, launch, *arguments, env=()):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.address, fd = listener.getsockname(), listener.fileno()
            command = "-m", *(word.format(fd) for word in self.program), *arguments
            self.master = launch(*command, cwd=ROOT, env=env, pass_fds=[fd])
        self.served, self._before = 0, {}

    def get(self, path):
        client = http.client.HTTPConnection(*self.address, timeout=40)
        client.request("GET", path)
        with client.getresponse() as response:
            assert response.status == 200
            answer = int(response.headers["Worker"]), response.read().decode()
        client.close()
        return answer

    def work(self):
        self.served += 1
        return self.get("/")[0]

    def scrape(self):
        """Checks that the totals are exact, and that nothing has fallen."""
        worker, text = self.get("/metrics")
        now = parsed(text)
        assert now[LEASES] == self.served
        for key, value in self._before.items():
            if re.fullmatch("forebay_.*_(total|bucket|count|sum)", key[0]):
                assert now[key] >= value, key
        self._before = now
        return worker, now


class Uvicorn(Gunicorn):
    program = "uvicorn", "tests.watch.served:application", "--interface=wsgi", "--fd={}"


def until_two(action):
    seen = set()
    eventually(lambda: seen.add(action()) or len(seen) >= 2, 40)
    return seen


@pytest.mark.parametrize("mode", ["plain", "preload", "gevent", "multiprocess"])
def test_any_worker_gives_the_totals_as_workers_come_and_go(launch, puppet, tmp_path, mode):
    arguments = {"preload": ["--preload"], "gevent": ["--worker-class=gevent"]}.get(mode, [])
    env = {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)} if mode == "multiprocess" else {}
    server = Gunicorn(launch, "--workers=2", *arguments, env=env)
    puppet()  # another application, whose pool has the same name
    killed, stopped = until_two(server.work)
    until_two(lambda: server.scrape()[0])
    now = server.scrape()[1]
    assert (now["forebay_max_connections", "db"], now["forebay_workers", "answering"]) == (10, 2)
    if mode == "multiprocess":
        assert now["requests_total",] == server.served

    os.kill(killed, signal.SIGKILL)
    eventually(lambda: not is_alive(killed))
    until_two(server.work)  # which no scrape has seen when the workers are stopped
    server.master.send_signal(signal.SIGHUP)
    eventually(lambda: not is_alive(stopped), 40)
    until_two(lambda: server.scrape()[0])
    server.work()
    server.scrape()


def test_a_lone_worker_that_is_recycled_loses_nothing_and_no_file_stays(launch, tmp_path):
    server = Gunicorn(launch, "--preload", "--max-requests=3")
    assert len({server.work() for _ in range(7)}) == 3
    server.scrape()
    server.master.terminate()
    server.master.wait()
    assert list(tmp_path.glob("tmp/*/*")) == []


def test_uvicorns_workers_are_one_service_whose_file_the_next_service_removes(launch, tmp_path):
    server = Uvicorn(launch, "--workers=2")
    until_two(server.work)
    until_two(lambda: server.scrape()[0])
    (left,) = tmp_path.glob("tmp/*/*")
    server.master.terminate()
    server.master.wait()
    successor = Gunicorn(launch, "--max-requests=3")
    assert len({successor.work() for _ in range(7)}) == 3
    successor.scrape()
    assert not left.exists()


def test_workers_of_multiprocessing_count_when_ended_or_frozen(puppet):
    app = puppet(POOL + SCRAPER + WORKER)
    app("hire(stay=False)")
    worker = app("result = hire(stay=True).pid")
    assert scraped(app)[LEASES] == 21
    assert scraped(app, "workers=False")[LEASES] == 1
    app(f"import os; os.kill({worker}, signal.SIGSTOP); os.waitpid({worker}, os.WUNTRACED)")
    now = scraped(app, "timeout=0.05")
    assert (now[LEASES], now["forebay_workers", "silent"]) == (21, 1)


def test_without_proc_a_service_is_a_process_group(puppet, tmp_path):
    no_proc = "from forebay._observe.channel import processes; processes._read = lambda *_: b''\n"
    app, other = (puppet(no_proc + POOL + SCRAPER + WORKER) for _ in range(2))
    app("hire(stay=False); hire(stay=True)")
    now = scraped(app)
    assert (now[LEASES], now["forebay_workers", "answering"], scraped(other)[LEASES]) == (21, 2, 1)
    app.process.communicate()
    assert list(tmp_path.glob("tmp/*/*")) == []


def test_a_child_of_celery_hands_over_its_counts(puppet):
    app = puppet(POOL + SCRAPER)
    app(f"""
        import os
        from celery.concurrency.prefork import process_destructor
        if not os.fork():
            {QUERY}
            process_destructor(os.getpid(), 0)
            os._exit(0)
        os.wait()
    """)
    assert scraped(app)[LEASES] == 2


def test_two_copies_of_one_program_are_two_targets_and_write_no_file(puppet, tmp_path):
    first, second = puppet(POOL + SCRAPER), puppet(POOL + SCRAPER)
    second(QUERY)
    assert [scraped(each)[LEASES] for each in (first, second)] == [1, 2]
    assert list((tmp_path / "tmp").iterdir()) == []


def test_a_closed_pool_keeps_its_counts(puppet):
    app = puppet(POOL + SCRAPER)
    app(f"pool.close(); {POOL}")
    now = scraped(app)
    assert (now[LEASES], now["forebay_max_connections", "db"]) == (2, 5)


def test_series_do_not_grow_with_tenants_or_logins(puppet, postgres):
    with postgres.admin() as admin:
        for login in range(3):
            admin.execute(f"CREATE ROLE watch_login_{login} LOGIN PASSWORD 'watch-secret'")
    urls = [
        re.sub("//[^@]*@", f"//watch_login_{n}:watch-secret@", postgres.url("postgres")) for n in range(3)
    ]
    app = puppet(
        f"import forebay; urls = {urls}\n"
        "pool = forebay.Pool(lambda t: forebay.Target(urls[int(t) // 3400], settings={'app.tenant': t}))\n"
        f"pool.execute('select 1', tenant='0'){SCRAPER}"
    )
    before = scraped(app)
    app("for tenant in range(1, 10_000):\n    with pool.connection(str(tenant)): pass")
    text = app("result = scrape()")
    assert {key for key in parsed(text) if key[0] != "forebay_diagnosis"} <= before.keys()
    assert "watch-secret" not in text
    assert "watch_login" not in text


def test_pool_names_are_bounded(puppet):
    app = puppet(
        "import forebay; pools = [forebay.Pool(URL, name=f'p{n}') for n in range(120)]\n"
        f"for pool in pools: {QUERY}{SCRAPER}"
    )
    now = scraped(app)
    for metric, total in (("forebay_hold_seconds_count", 120), ("forebay_max_connections", 1200)):
        values = [value for key, value in now.items() if key[0] == metric]
        assert (len(values), sum(values)) == (101, total)


def test_a_finding_is_a_gauge_and_promtool_accepts_the_output_and_the_rules(puppet):
    app = puppet(POOL + SCRAPER + LEAK)
    eventually(lambda: scraped(app).get(("forebay_diagnosis", "db", "leak")) == 1)
    text, rules = app("result = scrape()"), ROOT / "alerts/forebay.yml"
    for command in (["check", "metrics"], ["check", "rules", rules], ["test", "rules", "alerts_test.yml"]):
        command = [find_program("promtool"), *command]  # noqa: PLW2901
        result = subprocess.run(command, input=text, cwd=HERE, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stdout + result.stderr
    assert set(re.findall(r"\bforebay_\w+", rules.read_text())) <= {key[0] for key in parsed(text)}


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), "1", None])
def test_a_bad_timeout_is_refused(timeout):
    with pytest.raises(forebay.ConfigError, match="timeout is"):
        Collector(timeout=timeout)


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    monkeypatch.setattr(books, "_parents", lambda: [tmp_path / "missing", tmp_path])
    return SharedBook(channel.identity().service)


def test_an_old_or_late_answer_neither_lowers_nor_doubles(ledger, puppet):
    worker = puppet("pass")
    who = replace(channel.identity(), pid=worker.pid)
    assert (
        ledger.settle({who: {"db": {"n": 5}}}) == ledger.settle({who: {"db": {"n": 3}}}) == {"db": {"n": 5}}
    )
    worker.process.communicate()
    assert ledger.settle({}) == ledger.settle({who: {"db": {"n": 5}}}) == {"db": {"n": 5}}


def test_a_worker_frozen_with_the_lock_only_delays_the_counts(ledger, tmp_path, monkeypatch):
    monkeypatch.setattr(books, "_PATIENCE", 0.01)
    ledger.settle({channel.identity(): {"db": {"n": 1}}})
    held = os.open(next(tmp_path.glob("forebay-*/totals*")), os.O_RDONLY)
    fcntl.flock(held, fcntl.LOCK_EX)
    assert ledger.settle({channel.identity(): {"db": {"n": 2}}}) == {"db": {"n": 1}}
    os.close(held)
    assert ledger.settle({channel.identity(): {"db": {"n": 2}}}) == {"db": {"n": 2}}


def test_the_ledger_of_a_service_that_is_over_is_removed(ledger, puppet):
    master = puppet("pass")
    old = SharedBook(master("from forebay._observe import channel; result = channel.identity().service"))
    old.settle({})
    ledger.settle({})
    assert old.exists()
    master.process.communicate()
    SharedBook("another").settle({})
    assert (old.exists(), ledger.exists()) == (False, True)


def test_with_nowhere_to_write_workers_give_gauges_alone(puppet):
    app = puppet(POOL + SCRAPER + WORKER)
    app("from forebay._observe.channel import books; books._parents = list; hire(stay=True)")
    now = scraped(app)
    assert LEASES not in now
    assert now["forebay_max_connections", "db"] == 10
