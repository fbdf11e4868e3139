"""The pool's metrics, served from a thread of their own."""

from collections.abc import Iterator
from contextlib import contextmanager

from forebay._errors import ConfigError
from forebay._extras import how_to_install
from forebay._observe.log import logger
from forebay._proxy.config import ProxyConfig


@contextmanager
def serving_metrics(config: ProxyConfig) -> Iterator[None]:
    if not config.metrics_port:
        yield
        return
    try:
        from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
    except ImportError:
        raise ConfigError(f"metrics_port needs prometheus-client: {how_to_install('prometheus')}") from None
    from forebay.prometheus import Collector

    registry = CollectorRegistry()
    registry.register(Collector(workers=False))
    ProcessCollector(registry=registry)
    where = f"{config.metrics_addr}:{config.metrics_port}"
    try:
        server, _ = start_http_server(config.metrics_port, config.metrics_addr, registry)
    except OSError as error:
        raise ConfigError(
            f"cannot serve metrics on {where}: {error.strerror}; change metrics_addr or metrics_port"
        ) from None
    logger.info("metrics at http://%s/metrics", where)
    with server:
        try:
            yield
        finally:
            server.shutdown()
