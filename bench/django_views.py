"""Django views through its WSGI handler, against Django's built-in pool.

Django's settings are global, so each contestant is a process, which runs a round when it is told to.
"""

import asyncio
import multiprocessing
import statistics
import time
from contextlib import ExitStack, closing
from importlib.metadata import version
from urllib.parse import urlsplit
from wsgiref.util import setup_testing_defaults

from bench.closed_loop import run_callers
from bench.report import at_least, compare, note

BUDGET, OUTSIDE_CALL = 4, 0.2
CONTESTANTS = {
    "forebay": ("forebay.django", {"max_connections": BUDGET}),
    "built-in pool": ("django.db.backends.postgresql", {"min_size": BUDGET, "max_size": BUDGET}),
}
urlpatterns = []


def _application(name, url):
    import django
    from django.conf import settings
    from django.core.handlers.wsgi import WSGIHandler
    from django.db import models
    from django.http import HttpResponse
    from django.urls import path

    server, (engine, pool) = urlsplit(url), CONTESTANTS[name]
    database = {
        "ENGINE": engine, "NAME": server.path[1:], "OPTIONS": {"pool": pool, "sslmode": "disable"},
        "HOST": server.hostname, "PORT": server.port, "USER": server.username, "PASSWORD": server.password,
    }  # fmt: skip
    if name == "forebay":  # with a tenant, so that it pays for the checks of ownership
        pool.update(settings={"app.tenant_id": "{tenant}"}, max_per_tenant=BUDGET)
    settings.configure(DATABASES={"default": database}, ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"])
    django.setup()

    class Item(models.Model):
        id = models.IntegerField(primary_key=True)
        name = models.TextField()

        class Meta:
            app_label, db_table = "bench", "items"

    def outside(request):
        first = Item.objects.get(pk=1)
        time.sleep(OUTSIDE_CALL)
        return HttpResponse(first.name + Item.objects.get(pk=2).name)

    def quick(request):
        return HttpResponse("".join(Item.objects.get(pk=key).name for key in range(5)))

    urlpatterns.extend([path("outside", outside), path("quick", quick)])
    return WSGIHandler()


def _serve(name, url, pipe):
    import forebay

    application = _application(name, url)

    def expect_success(status, headers):
        if status != "200 OK":
            raise RuntimeError(f"{name} answered {status}")

    async def request(view):
        environ = {"PATH_INFO": f"/{view}"}
        setup_testing_defaults(environ)
        with forebay.tenant("acme"):
            application(environ, expect_success).close()

    for view, threads, seconds, warm_up in iter(pipe.recv, None):
        rate, _ = asyncio.run(run_callers(request, [view], threads, seconds, warm_up=warm_up, threads=True))
        pipe.send(rate)


def _race(pipes, rounds, *trial):
    rates = {name: [] for name in pipes}
    for _ in range(rounds):
        for name, pipe in pipes.items():
            pipe.send(trial)
            rates[name].append(pipe.recv())
    for name, runs in rates.items():
        note(f"   {name:24}{', '.join(f'{rate:.0f}' for rate in runs)}/s")
    return {name: statistics.median(runs) for name, runs in rates.items()}


async def views(lab):
    lab.versions[f"Django {version('django')}"] = None
    spawn, pipes = multiprocessing.get_context("spawn"), {}
    with ExitStack() as stack:
        for name in lab.chosen(CONTESTANTS):
            pipes[name], theirs = spawn.Pipe()
            with closing(theirs):
                process = spawn.Process(target=_serve, args=(name, lab.shared_url(), theirs))
                process.start()
            stack.callback(process.join)
            stack.callback(process.terminate)
        outside = _race(pipes, 1, "outside", 32, lab.seconds or 4, 1)
        alone = _race(pipes, 9, "quick", 1, lab.seconds or 0.4, 0.1)
        crowded = _race(pipes, 5, "quick", 32, lab.seconds or 0.8, 0.2)
    title = "Django view of query, 200 ms outside call, query; 32 threads, 4 connections"
    return [
        compare(title, outside, "/s", at_least(6)),
        compare("Django view of five quick queries, one thread", alone, "/s", at_least(0.95)),
        compare("The same on 32 threads and 4 connections", crowded, "/s", at_least(0.95)),
    ]


BENCHMARKS = {"django": views}
