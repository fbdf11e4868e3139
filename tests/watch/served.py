"""A WSGI application that serves its own metrics, as docs/metrics.md shows."""

import os

import prometheus_client
from prometheus_client import multiprocess

import forebay
from forebay.prometheus import Collector

pool = forebay.Pool(os.environ["URL"], max_connections=5, name="db")
requests = prometheus_client.Counter("requests", "Requests served.")
MULTIPROCESS = "PROMETHEUS_MULTIPROC_DIR" in os.environ
if not MULTIPROCESS:
    prometheus_client.REGISTRY.register(Collector(timeout=20))


def application(environ, start_response):
    registry, body = prometheus_client.REGISTRY, b""
    if environ["PATH_INFO"] == "/metrics":
        if MULTIPROCESS:
            registry = prometheus_client.CollectorRegistry()
            multiprocess.MultiProcessCollector(registry)
            registry.register(Collector(timeout=20))
        body = prometheus_client.generate_latest(registry)
    else:
        pool.execute("select 1", tenant="acme")
        requests.inc()
    start_response("200 OK", [("Worker", str(os.getpid())), ("Content-Length", str(len(body)))])
    return [body]
