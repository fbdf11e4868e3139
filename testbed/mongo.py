"""MongoDB with authentication, standalone or as a replica set."""

import contextlib
import secrets

import pymongo

from testbed.programs import find_program
from testbed.server import HOST, PASSWORD, Server, format_url
from testbed.waiting import eventually

_REPLICA_SET = "testbed"


class Mongo:
    """Has the users `root` and `app`, who may read and write every database.

    Starts, stops and closes like a `Server`, and each of `members` is one.
    """

    def __init__(self, members=1):
        self.replica_set = _REPLICA_SET if members > 1 else None
        key = secrets.token_hex(16) if self.replica_set else None
        self.members = [_Member(key) for _ in range(members)]
        self.ports = [member.port for member in self.members]
        self.port = self.ports[0]
        self.passwords = {}

    def __enter__(self):
        return self.start()

    def __exit__(self, *exc_info):
        self.close()

    def start(self):
        try:
            for member in self.members:
                member.start()
            if not self.passwords:
                self._provision()
            eventually(self.primary, timeout=60)
        except BaseException:
            self.close()
            raise
        return self

    def stop(self, *, crash=False):
        for member in self.members:
            member.stop(crash=crash)

    def restart(self, *, crash=False):
        self.stop(crash=crash)
        self.start()

    def close(self):
        self.passwords.clear()
        for member in self.members:
            member.close()

    def log_text(self):
        return "".join(member.log_text() for member in self.members)

    def admin(self):
        """A new root client, for the caller to close."""
        return pymongo.MongoClient(self.url(user="root"))

    def url(self, database="", user="app", port=None):
        """With `port`, such as a relay's, the client goes there alone and discovers no members."""
        url = format_url(
            "mongodb", user, self.passwords.get(user, PASSWORD), [port] if port else self.ports, database
        )
        url += "?authSource=admin"
        if port:
            return url + "&directConnection=true"
        return url + (f"&replicaSet={self.replica_set}" if self.replica_set else "")

    def create_user(self, name, password=PASSWORD, database=None):
        """A login, kept in `admin`, for `database` alone or by default for all of them."""
        role = "readWriteAnyDatabase" if database is None else {"role": "readWrite", "db": database}
        with self.admin() as client:
            client.admin.command(
                "createUser", name, pwd=password, roles=[role], writeConcern={"w": len(self.members)}
            )
        self.passwords[name] = password

    def primary(self):
        """The running member that takes writes, or None during an election."""
        return next((member for member in self.members if member.is_primary()), None)

    def step_down(self):
        """Return the new primary, once another member has taken over."""
        old = eventually(self.primary, timeout=30)
        with old.admin() as client:
            client.admin.command("replSetStepDown", 10, secondaryCatchUpPeriodSecs=5)
        new = eventually(self.primary, timeout=30)
        with old.admin() as client:
            # Lifts its ban on standing for election, so that a test can step down again at once.
            client.admin.command("replSetFreeze", 0)
        return new

    def _provision(self):
        # Until the first user exists, the server lets loopback clients initiate the set and create one.
        first = self.members[0]
        if self.replica_set:
            hosts = [{"_id": index, "host": f"{HOST}:{port}"} for index, port in enumerate(self.ports)]
            config = {
                "_id": self.replica_set,
                "members": hosts,
                "writeConcernMajorityJournalDefault": False,
                "settings": {"heartbeatIntervalMillis": 250, "electionTimeoutMillis": 3000},
            }
            with first.client() as client:
                client.admin.command("replSetInitiate", config)
        with eventually(self.primary, timeout=60).client() as client:
            client.admin.command("createUser", "root", pwd=PASSWORD, roles=["root"])
        self.create_user("app")


class _Member(Server):
    def __init__(self, key):
        super().__init__()
        self._program = find_program("mongod")
        self._key = key

    def client(self, **options):
        return pymongo.MongoClient(
            HOST, self.port, directConnection=True, serverMonitoringMode="poll", **options
        )

    def admin(self):
        """A new root client of this member alone. It holds two sockets once it has run a command."""
        return self.client(username="root", password=PASSWORD)

    def is_primary(self):
        if self._process is not None:
            with contextlib.suppress(pymongo.errors.AutoReconnect), self.client() as client:
                return client.admin.command("hello")["isWritablePrimary"]
        return False

    def _prepare(self):
        self._run("mkdir", "data")

    def _command(self):
        command = [self._program, "--dbpath=data", f"--bind_ip={HOST}", f"--port={self.port}", "--auth"]
        command += ["--nounixsocket", "--wiredTigerCacheSizeGB=0.25"]
        parameters = ["diagnosticDataCollectionEnabled=false"]
        if self._key:
            command += [f"--replSet={_REPLICA_SET}", f"--keyFile={self._write('key', self._key)}"]
            command += ["--oplogSize=64"]
            # By default a member lingers for 15 s after it is told to stop.
            parameters += ["shutdownTimeoutMillisForSignaledShutdown=100"]
        return command + [f"--setParameter={parameter}" for parameter in parameters]
