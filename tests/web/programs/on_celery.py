import os

from celery import Celery

import forebay
import forebay.celery

app = Celery(broker=os.environ["BROKER"], backend=os.environ["BROKER"])
pool = forebay.Pool(os.environ["DATABASE_URL"])
forebay.celery.install(pool)


@app.task(name="where")
def where(earlier=()):
    try:
        return [*earlier, pool.fetchone("select current_database()")[0]]
    except forebay.NoTenant:
        return [*earlier, None]


@app.task(name="retried", bind=True)
def retried(self):
    if not self.request.retries:
        with forebay.tenant("globex"):
            raise self.retry(countdown=0)
    return where()


@app.task(name="careless")
def careless():
    forebay.tenant("globex").__enter__()


@app.task(name="facts")
def facts():
    return pool.settings.max_connections, pool.stats().connects
