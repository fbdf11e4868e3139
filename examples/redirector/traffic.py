"""The same traffic for both services. Lookups and sockets are counted on the server."""

import random
import secrets
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from urllib.parse import urlsplit

import pymongo

from examples.redirector.cure import Pooled
from examples.redirector.outage import CachedClients

CLICKERS, VIEWERS = 4, 4
THINKING = 0.3  # what a dashboard spends between its two queries, say on another service


@dataclass
class Outcome:
    clicks: int
    failed_clicks: int
    seconds_a_click: float
    lookups_a_click: float
    evictions: int
    dashboards: int
    failed_dashboards: int
    peak_sockets: int


def compare(url, organisations, size, clicks):
    """The outcomes of the outage and of the cure."""
    names = [f"org{number}" for number in range(organisations)]
    with _databases(url, names) as (admin, template), tempfile.TemporaryDirectory() as directory:
        # The cure goes first: the outage's sockets linger, and would be counted as its own.
        with closing(Pooled(template, names, size, f"{directory}/owners.db")) as service:
            cure = _drive(service, admin, names, clicks)
        with closing(CachedClients(template, names, size)) as service:
            return _drive(service, admin, names, clicks), cure


@contextmanager
def _databases(url, names):
    prefix, parts = f"redirector_{secrets.token_hex(3)}_", urlsplit(url)
    query = parts.query
    if parts.username and "authsource" not in query.lower():
        query = "&".join(filter(None, [query, f"authSource={parts.path[1:] or 'admin'}"]))
    with pymongo.MongoClient(url, maxPoolSize=1, serverMonitoringMode="poll") as admin:
        try:
            for name in names:
                admin[prefix + name].create_collection("links")
            yield admin, parts._replace(path=f"/{prefix}{{tenant}}", query=query).geturl()
        finally:
            for name in names:
                admin.drop_database(prefix + name)


def _drive(service, admin, names, clicks):
    def status():
        answer = admin.admin.command("serverStatus")
        return answer["connections"]["current"], answer["metrics"]["commands"]["find"]["total"]

    def click(code):
        start = time.monotonic()
        try:
            found = service.resolve(code)
        except pymongo.errors.PyMongoError:
            found = None
        return found == f"https://example.com/{code}", time.monotonic() - start

    def view(name):
        outcomes = []
        while not (outcomes and done.is_set()):
            try:
                with service.database(name) as db:
                    db.links.estimated_document_count()
                    time.sleep(THINKING)
                    db.links.estimated_document_count()
                outcomes.append(True)
            except pymongo.errors.PyMongoError:
                outcomes.append(False)
        return outcomes

    idle_sockets, _ = status()
    codes, owners, done = [secrets.token_hex(4) for _ in range(clicks)], random.Random(0), threading.Event()
    for code in codes:
        service.shorten(owners.choice(names), code, f"https://example.com/{code}")
    (peak, finds), evictions = status(), service.evictions
    with ThreadPoolExecutor(VIEWERS) as viewers, ThreadPoolExecutor(CLICKERS) as clickers:
        try:
            views = viewers.map(view, names[-VIEWERS:])
            answers = [clickers.submit(click, code) for code in codes]
            while True:
                time.sleep(0.02)
                peak = max(peak, status()[0])
                if all(answer.done() for answer in answers):
                    break
        finally:
            done.set()
        viewed = [outcome for outcomes in views for outcome in outcomes]
    found, seconds = zip(*(answer.result() for answer in answers), strict=True)
    return Outcome(
        clicks=clicks,
        failed_clicks=found.count(False),
        seconds_a_click=sum(seconds) / clicks,
        lookups_a_click=(status()[1] - finds) / clicks,
        evictions=service.evictions - evictions,
        dashboards=len(viewed),
        failed_dashboards=viewed.count(False),
        peak_sockets=peak - idle_sockets,
    )
