"""The same traffic for both services. Lookups and sockets are counted on the server."""

import random
import secrets
import tempfile
import threading
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from urllib.parse import urlsplit

import pymongo

import forebay
from examples.redirector.cure import Pooled
from examples.redirector.outage import CachedClients

FAILURES = (pymongo.errors.PyMongoError, forebay.Error)
CLICKERS = 4
BETWEEN_CLICKS = 0.02
VIEWS = 100  # clicks go on until this many dashboards have been read beside them
THINKING, LONGEST_THINKING = 0.6, 2.5  # between a dashboard's two queries, say on another service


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


def compare(url, organisations, size, clicks, views=VIEWS):
    """The outcomes of the outage and of the cure."""
    names = [f"org{number}" for number in range(organisations)]
    with _databases(url, names) as (admin, template), tempfile.TemporaryDirectory() as directory:
        drive = partial(_drive, admin=admin, names=names, clicks=clicks, viewers=size // 3 + 1, views=views)
        # The cure goes first: the outage's sockets linger, and would be counted as its own.
        with closing(Pooled(template, names, size, f"{directory}/owners.db")) as service:
            cure = drive(service)
        with closing(CachedClients(template, names, size)) as service:
            return drive(service), cure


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


def _drive(service, admin, names, clicks, viewers, views):
    def status():
        answer = admin.admin.command("serverStatus")
        return answer["connections"]["current"], answer["metrics"]["commands"]["find"]["total"]

    def click(code):
        start = time.monotonic()
        try:
            found = service.resolve(code)
        except FAILURES:
            found = None
        return found == f"https://example.com/{code}", time.monotonic() - start

    def keep_clicking():
        while not done.is_set() and (len(answers) < clicks or len(viewed) < views):
            answers.append(click(next(links)))
            time.sleep(BETWEEN_CLICKS)

    def keep_viewing(name):
        pauses = random.Random(name)
        while not done.is_set():
            try:
                with service.database(name) as db:
                    db.links.estimated_document_count()
                    time.sleep(min(pauses.expovariate(1 / THINKING), LONGEST_THINKING))
                    db.links.estimated_document_count()
                viewed.append(True)
            except FAILURES:
                viewed.append(False)

    idle_sockets, _ = status()
    codes, owners, done = [secrets.token_hex(4) for _ in range(clicks)], random.Random(0), threading.Event()
    for code in codes:
        service.shorten(owners.choice(names), code, f"https://example.com/{code}")
    (peak, finds), evictions = status(), service.evictions
    links, answers, viewed = cycle(codes), [], []
    with ThreadPoolExecutor(viewers + CLICKERS) as threads:
        try:
            users = [threads.submit(keep_viewing, name) for name in names[-viewers:]]
            users += [threads.submit(keep_clicking) for _ in range(CLICKERS)]
            while not wait(users, 0.02, FIRST_COMPLETED).done:
                peak = max(peak, status()[0])
        finally:
            done.set()
    for user in users:
        user.result()
    found, seconds = zip(*answers, strict=True)
    return Outcome(
        clicks=len(answers),
        failed_clicks=found.count(False),
        seconds_a_click=sum(seconds) / len(answers),
        lookups_a_click=(status()[1] - finds) / len(answers),
        evictions=service.evictions - evictions,
        dashboards=len(viewed),
        failed_dashboards=viewed.count(False),
        peak_sockets=peak - idle_sockets,
    )
