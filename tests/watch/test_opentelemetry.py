import contextlib
import uuid

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

import forebay
from forebay.opentelemetry import flush, instrument, uninstrument
from testbed.waiting import eventually
from tests.watch.conftest import POOL

PREFIX = "db.client.connection."


class Telemetry:
    def __init__(self):
        self.reader, self.pool = InMemoryMetricReader(), uuid.uuid4().hex
        self.provider = MeterProvider([self.reader], shutdown_on_exit=False)

    def read(self):
        """The unit and point of each series of the pool, by short name and further attributes."""
        found, data = {}, self.reader.get_metrics_data()
        for metric in data.resource_metrics[0].scope_metrics[0].metrics if data else ():
            for point in metric.data.data_points:
                attributes = dict(point.attributes)
                if attributes.pop(f"{PREFIX}pool.name") == self.pool:
                    found[" ".join([metric.name.removeprefix(PREFIX), *attributes.values()])] = (
                        metric.unit,
                        point,
                    )
        return found

    def count(self, name):
        found = self.read()
        return found[name][1].count if name in found else 0


@pytest.fixture
def telemetry():
    telemetry = Telemetry()
    instrument(telemetry.provider)
    instrument(telemetry.provider)
    yield telemetry
    uninstrument(telemetry.provider)


def test_the_standard_names_units_and_values(telemetry, url):
    with forebay.Pool(url, name=telemetry.pool, max_connections=3, max_per_tenant=2) as pool:
        pool.execute("select 1", tenant="globex")
        with pool.connection("acme"), pool.connection("acme"):
            with pytest.raises(forebay.AcquireTimeout), pool.connection("acme", timeout=0.02):
                pass
            values = {name: (u, p.value) for name, (u, p) in telemetry.read().items() if hasattr(p, "value")}
        assert {name: value for name, value in values.items() if not name.startswith("forebay.")} == {
            "count used": ("{connection}", 2),
            "count idle": ("{connection}", 1),
            "max": ("{connection}", 3),
            "limit": ("{connection}", 3),
            "idle.max": ("{connection}", 3),
            "idle.min": ("{connection}", 0),
            "pending_requests": ("{request}", 0),
            "timeouts": ("{timeout}", 1),
        }
        flush()
        eventually(lambda: telemetry.count("use_time") == 3)
        found = telemetry.read()
    assert {found[name][0] for name in ("use_time", "wait_time", "create_time")} == {"s"}
    assert found["create_time"][1].count == 3
    assert found["use_time"][1].max >= 0.02
    assert found["wait_time"][1].max >= 0.02
    assert 0.005 in found["wait_time"][1].explicit_bounds


@pytest.mark.parametrize("kind", ["threads", "asyncio"])
async def test_every_lease_is_recorded_once_by_the_time_the_pool_is_closed(telemetry, url, kind):
    if kind == "threads":
        with forebay.Pool(url, name=telemetry.pool) as pool:
            for _ in range(50):
                pool.execute("select 1", tenant="acme")
    else:
        async with forebay.AsyncPool(url, name=telemetry.pool) as pool:
            for _ in range(50):
                await pool.execute("select 1", tenant="acme")
    assert (telemetry.count("use_time"), telemetry.count("wait_time")) == (50, 50)


def test_a_short_program_exports_its_durations_at_exit(puppet):
    app = puppet(f"""
        import forebay.opentelemetry
        from opentelemetry.sdk.metrics import MeterProvider, export
        reader = export.PeriodicExportingMetricReader(export.ConsoleMetricExporter())
        forebay.opentelemetry.instrument(provider := MeterProvider([reader]))
        {POOL}
    """)
    assert f"{PREFIX}use_time" in app.process.communicate()[0]


def test_pool_names_are_bounded(telemetry, url):
    with contextlib.ExitStack() as stack:
        for number in range(110):
            stack.enter_context(forebay.Pool(url, name=f"many-{number}")).execute("select 1", tenant="acme")
        flush()
        metrics = telemetry.reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    names = {point.attributes[f"{PREFIX}pool.name"] for each in metrics for point in each.data.data_points}
    assert (len(names), "(other pools)" in names) == (101, True)
    (budgets,) = [each.data.data_points for each in metrics if each.name == f"{PREFIX}max"]
    assert sum(point.value for point in budgets) >= 1100


def test_it_can_be_stopped_and_started_again(telemetry, url):
    uninstrument(telemetry.provider)
    with contextlib.closing(forebay.Pool(url, name=telemetry.pool)) as pool:
        pool.execute("select 1", tenant="acme")
        assert telemetry.read() == {}
        instrument(telemetry.provider)
        assert telemetry.read()["count idle"][1].value == 1
