"""Valkey, with nothing kept on disk: a restart empties it. Alone, behind a Sentinel, or as a cluster."""

from contextlib import ExitStack

import redis

from testbed.programs import find_program
from testbed.server import HOST, Server, free_port
from testbed.waiting import eventually

SERVICE = "testbed"


class Valkey(Server):
    def __init__(self, *options, tls=False):
        """With `tls`, it has a second port, for `tls_url()`."""
        super().__init__()
        self._tls_port = free_port() if tls else None
        self._program = find_program("valkey-server")
        self._options = ["--save", "", "--appendonly", "no", "--repl-diskless-sync-delay", 0, *options]

    def admin(self):
        return redis.Redis(HOST, self.port)

    def url(self, database=0, port=None):
        return f"redis://{HOST}:{port or self.port}/{database}"

    def tls_url(self):
        return f"rediss://{HOST}:{self._tls_port}?ssl_ca_certs={self.ca_file}"

    def call(self, *command):
        with self.admin() as admin:
            return admin.execute_command(*command)

    def is_in_sync(self):
        with self.admin() as admin:
            return admin.info("replication").get("master_link_status") == "up"

    def _prepare(self):
        if self._tls_port:
            pem = self._write_certificate()
            self._options += ["--tls-port", self._tls_port, "--tls-auth-clients", "no"]
            self._options += ["--tls-cert-file", pem, "--tls-key-file", pem]

    def _command(self):
        return [self._program, "--bind", HOST, "--port", self.port, *self._options]


class _Sentinel(Valkey):
    def __init__(self, primary):
        super().__init__()
        self._primary = primary

    def _prepare(self):
        lines = [
            f"monitor {SERVICE} {HOST} {self._primary.port} 1",
            f"down-after-milliseconds {SERVICE} 30000",
        ]
        self._write("sentinel.conf", "".join(f"sentinel {line}\n" for line in lines))

    def _command(self):
        return [self._program, "sentinel.conf", "--sentinel", "--bind", HOST, "--port", self.port]


class ValkeySentinel(ExitStack):
    """A `primary` and a `replica`, under one `sentinel`."""

    def __enter__(self):
        with ExitStack() as stack:
            self.primary = stack.enter_context(Valkey())
            self.replica = stack.enter_context(Valkey("--replicaof", HOST, self.primary.port))
            eventually(self.replica.is_in_sync)
            self.sentinel = stack.enter_context(_Sentinel(self.primary))
            self.sentinel.call("SENTINEL", "DEBUG", "INFO-PERIOD", 100)
            self.push(stack.pop_all())
        return self

    def url(self):
        return f"redis+sentinel://{HOST}:{self.sentinel.port}/{SERVICE}"

    def fail_over(self):
        """Return once the Sentinel names the replica. The old primary goes on answering."""

        def has_begun():
            try:
                return self.sentinel.call("SENTINEL", "FAILOVER", SERVICE)
            except redis.ResponseError:  # it has yet to hear from the replica
                return False

        def named():
            return int(self.sentinel.call("SENTINEL", "GET-MASTER-ADDR-BY-NAME", SERVICE)[1])

        eventually(has_begun, timeout=30)
        eventually(lambda: named() == self.replica.port, timeout=30)


class ValkeyCluster(ExitStack):
    """Two `nodes`. The second has every slot, so the URL's node holds no key."""

    def __enter__(self):
        with ExitStack() as stack:
            buses = free_port(), free_port()
            self.nodes = first, second = [
                stack.enter_context(Valkey("--cluster-enabled", "yes", "--cluster-port", bus))
                for bus in buses
            ]
            second.call("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
            first.call("CLUSTER", "MEET", HOST, second.port, buses[1])
            for node in self.nodes:
                eventually(
                    lambda node=node: "cluster_state:ok" in str(node.call("CLUSTER", "INFO")), timeout=30
                )
            self.push(stack.pop_all())
        return self

    def url(self):
        return self.nodes[0].url()

    def move(self, key):
        """Move the key's slot to the first node, as a resharding does."""
        target, source = self.nodes
        slot = source.call("CLUSTER", "KEYSLOT", key)
        target_id, source_id = (node.call("CLUSTER", "MYID") for node in self.nodes)
        target.call("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
        source.call("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
        source.call("MIGRATE", HOST, target.port, key, 0, 5000)
        for node in self.nodes:
            node.call("CLUSTER", "SETSLOT", slot, "NODE", target_id)
