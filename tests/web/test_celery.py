import pytest
from celery import Celery, chord

import forebay
import forebay.celery


@pytest.fixture(scope="module", params=["prefork", "threads"])
def task(request, launch, valkey):
    broker = valkey.url(1 + request.param_index)
    forebay.celery.install()
    options = f"--pool {request.param} --concurrency 2 --without-mingle --without-gossip"
    with (
        launch(f"celery -A tests.web.programs.on_celery worker {options}", BROKER=broker),
        Celery(broker=broker, backend=broker, set_as_current=False) as app,
    ):
        yield app.signature


def test_the_tenant_travels_with_tasks_retries_chains_and_chords(task):
    with forebay.tenant("acme"):
        sent = [
            task("where").delay(),
            task("retried").delay(),
            (task("retried") | task("where") | task("where")).delay(),
            chord([task("where"), task("where")], task("where"), app=task("where").app).delay(),
        ]
    acme = ["web_acme"]
    assert [result.get(30) for result in sent] == [acme, acme, acme * 3, [acme, acme, *acme]]


@pytest.mark.parametrize("chained", [False, True])
def test_a_chords_body_has_its_senders_tenant_and_not_its_last_members(task, chained):
    body = task("where")
    for name in (None, "acme"):
        members = [task("where").set(headers={forebay.celery.HEADER: "globex"}) for _ in range(2)]
        members = [member | task("where") for member in members] if chained else members
        with forebay.tenant(name):
            sent = chord(members, body, app=body.app).delay()
        assert sent.get(30) == [["web_globex"] * (1 + chained)] * 2 + [name and f"web_{name}"]


def test_so_has_the_body_of_a_chord_of_chords(task):
    app = task("where").app

    def elsewhere():
        return task("where").set(headers={forebay.celery.HEADER: "globex"})

    inner = [chord([elsewhere(), elsewhere()], elsewhere(), app=app) for _ in range(2)]
    with forebay.tenant("acme"):
        assert chord(inner, task("where"), app=app).delay().get(30)[-1] == "web_acme"


def test_a_hundred_tasks_share_few_connections_and_inherit_no_tenant(task):
    sent = []
    for name in ["acme", None, "globex", None] * 25:
        with forebay.tenant(name):
            if name:
                task("careless").delay().forget()
            sent.append((task("where").delay(), [name and f"web_{name}"]))
    assert [result.get(30) for result, _ in sent] == [expected for _, expected in sent]
    budget, connects = task("facts").delay().get(30)
    assert budget == 4  # the worker profile's
    assert connects <= 4


def test_an_eager_task_keeps_its_callers_tenant():
    forebay.celery.install()
    who = Celery(set_as_current=False).task(name="who", shared=False)(forebay.current_tenant)
    with forebay.tenant("acme"):
        assert who.apply().result == forebay.current_tenant() == "acme"
    assert forebay.current_tenant() is None
