"""Logging in, on both sides of the proxy."""

import base64
import getpass
import hashlib
import hmac
import re
import socket
import ssl
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from operator import xor
from time import monotonic

import asyncpg
import psycopg
import pytest
import trustme

import testbed
from forebay._proxy import wire
from forebay._proxy.config import ProxyConfig, Tls
from forebay._proxy.passwords import Password, derive
from forebay._proxy.records import Destination
from forebay._proxy.server_login import Dialer
from testbed.server import HOST, PASSWORD, free_port
from testbed.waiting import eventually
from tests.proxy.operating import Raw, Running, entry, sqlstate, write_files

ODD_PASSWORD = "p\u00e4ss \u2168 \u0007"  # SASLprep refuses it, so it counts as it is
ENCRYPTED = "select ssl from pg_stat_ssl where pid = pg_backend_pid()"


@pytest.fixture(scope="module")
def server():
    with testbed.Postgres(tls=True) as server:
        for role in ("hashed", "legacy", "looked_up", "expired", "clear", "sealed", "bare"):
            server.create_role(role)
        server.create_role("odd", password=ODD_PASSWORD)
        rules = server.directory / "data/pg_hba.conf"
        own = ["host all legacy all md5", "host all clear all password"]
        own += ["hostnossl all sealed all reject", "hostssl all bare all reject"]
        rules.write_text("\n".join([*own, rules.read_text()]))
        with server.admin() as admin:
            admin.execute(f"alter role legacy password '{md5('legacy')}'")
            admin.execute("alter role expired valid until '2001-01-01'")
        server.restart()
        yield server


def md5(user):
    return "md5" + hashlib.md5((PASSWORD + user).encode()).hexdigest()


def verifier(server, role):
    with server.admin() as admin:
        return admin.execute("select rolpassword from pg_authid where rolname = %s", [role]).fetchone()[0]


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    authority = trustme.CA()
    authority.directory = tmp_path_factory.mktemp("certificates")
    authority.cert_pem.write_to_path(authority.directory / "ca.pem")
    for name, certificate in (
        ("proxy", authority.issue_cert(HOST)),
        ("app", authority.issue_cert("app.example", common_name="app")),
    ):
        certificate.private_key_and_cert_chain_pem.write_to_path(authority.directory / f"{name}.pem")
        (authority.directory / f"{name}.pem").chmod(0o600)
    return authority


def client_tls(authority, mode):
    files = {"cert_file": "proxy.pem", "key_file": "proxy.pem", "ca_file": "ca.pem"}
    return {"client_tls_sslmode": mode} | {
        f"client_tls_{k}": authority.directory / v for k, v in files.items()
    }


@pytest.fixture(scope="module")
def running(server, authority, tmp_path_factory):
    directory = tmp_path_factory.mktemp("login")
    with tempfile.TemporaryDirectory() as sockets:  # a socket's path must be short
        with Running(directory, files(directory, server, authority, sockets)) as running:
            running.sockets = sockets
            yield running


@pytest.fixture
def configure(server, authority, running):
    """Rewrites the files of the one proxy, and reloads it."""

    def configure(**changes):
        files(running.directory, server, authority, running.sockets, **changes)
        with running.connect("pgbouncer", "pgbouncer", host=running.sockets) as console:
            console.execute("RELOAD")
        return running

    return configure


def files(directory, server, authority, sockets, databases=(), users=(), **settings):
    databases = {"main": entry(server, "dbname=postgres"), **dict(databases)}
    users = {"app": PASSWORD, "postgres": PASSWORD, "hashed": verifier(server, "hashed"), **dict(users)}
    settings = {"unix_socket_dir": sockets, **client_tls(authority, "allow"), **settings}
    return write_files(directory, databases, users, **settings)


def refusal(proxy, *login, **options):
    with pytest.raises(psycopg.OperationalError) as caught:
        proxy.value("select 1", *login, **{"sslmode": "disable", **options})
    return str(caught.value)


def failed_scram(proxy, user, database):
    """What a stranger sees: the mechanisms, the salt, the iterations and the error."""
    with proxy.raw() as client:
        offer = client.start(user, database)
        first = b"n,,n=,r=nonce"
        _, body = client.ask(wire.message(b"p", b"SCRAM-SHA-256\0" + wire.INT32.pack(len(first)) + first))
        nonce, salt, iterations = body[4:].split(b",")
        began = monotonic()
        _, error = client.ask(wire.message(b"p", b"c=biws,%b,p=%b" % (nonce, base64.b64encode(bytes(32)))))
        assert monotonic() - began >= 0.09
        return salt, (offer, len(salt), iterations, error.replace(user.encode(), b"?"))


@pytest.mark.parametrize(
    ("auth_type", "user", "method"),
    [
        ("scram-sha-256", "app", "scram-sha-256"),
        ("scram-sha-256", "hashed", "scram-sha-256"),
        ("md5", "hashed", "scram-sha-256"),
        ("md5", "legacy", "md5"),
        ("md5", "app", "md5"),
        ("plain", "clear", "password"),
        ("plain", "legacy", "password"),
        ("plain", "hashed", "password"),
    ],
)
def test_each_stored_form_reaches_the_server_as_its_user(configure, auth_type, user, method):
    proxy = configure(auth_type=auth_type, users={"legacy": md5("legacy"), "clear": PASSWORD})
    assert "password authentication failed" in refusal(proxy, "main", user, "wrong")
    assert proxy.value("select current_user", "main", user, require_auth=method) == user


def test_a_stored_hash_is_not_a_password_and_an_empty_one_admits_nobody(configure, server):
    proxy = configure(auth_type="plain", users={"legacy": md5("legacy"), "empty": ""})
    for user, stored in (("legacy", md5("legacy")), ("hashed", verifier(server, "hashed"))):
        assert "password authentication failed" in refusal(proxy, "main", user, stored)
    with proxy.raw() as client:
        client.start("empty", "main")
        assert sqlstate(client.ask(wire.message(b"p", b"\0"))) == "28P01"


def test_a_password_that_saslprep_refuses(configure):
    assert configure(users={"odd": ODD_PASSWORD}).value("select 1", "main", "odd", ODD_PASSWORD) == 1


async def test_asyncpg_logs_in(configure):
    port = configure().port
    connection = await asyncpg.connect(
        host=HOST, port=port, user="hashed", password=PASSWORD, database="main"
    )
    assert await connection.fetchval("select current_user") == "hashed"
    await connection.close()


def test_no_client_gets_a_socket_of_another_login(configure, server):
    proxy = configure(max_connections=1, databases={"forced": entry(server, "dbname=postgres user=postgres")})
    with ExitStack() as stack:
        logins = [("main", "app", "app"), ("main", "hashed", "hashed"), ("forced", "app", "postgres")]
        clients = [(stack.enter_context(proxy.connect(*login[:2])), login[2]) for login in logins]
        for client, user in clients * 2:
            assert client.execute("select session_user").fetchone() == (user,)


def test_a_stranger_learns_nothing_of_users_or_databases(configure, server):
    databases = {"asking": entry(server, "dbname=postgres auth_user=postgres")}
    proxy = configure(databases=databases | {"absent": entry(server, "auth_user=postgres")})
    logins = [(user, "main") for user in ("app", "hashed", "nobody")]
    logins += [("app", "unlisted"), ("app", "pgbouncer"), ("nobody", "absent")]
    logins += [("looked_up", "asking"), ("nobody", "asking")]
    seen = {login: failed_scram(proxy, *login) for login in logins}
    assert len({rest for _, rest in seen.values()}) == 1
    assert seen["nobody", "main"][0] == seen["nobody", "asking"][0] != seen["app", "main"][0]
    assert "does not exist" in refusal(proxy, "unlisted")


def test_feigned_salts_outlast_a_restart_and_md5_hides_who_has_a_verifier(configure, running):
    proxy = configure(auth_type="md5", users={"legacy": md5("legacy")})
    offers = set()
    for number in range(40):
        with proxy.raw() as client:
            offers.add(client.start(f"nobody{number}", "main")[1][:4])
    assert offers == {wire.INT32.pack(5), wire.INT32.pack(10)}
    configure()
    with Running(running.directory, "pgbouncer.ini", "--set", "unix_socket_dir=") as second:
        assert failed_scram(second, "nobody", "main") == failed_scram(proxy, "nobody", "main")


def test_auth_query_runs_inside_the_budget(configure, server):
    proxy = configure(auth_user="postgres", max_connections=1)
    assert proxy.value("select current_user", "main", "looked_up") == "looked_up"
    eventually(lambda: server.sessions() == 1)
    for user in ("expired", "x' or '1' = '1", "looked_up" + " " * 60):
        assert "password authentication failed" in refusal(proxy, "main", user)
    with server.admin() as admin:
        admin.execute("alter role looked_up password 'changed'")
    assert "password authentication failed" in refusal(proxy, "main", "looked_up")
    assert proxy.value("select current_user", "main", "looked_up", "changed") == "looked_up"


def test_auth_dbname_serves_other_databases_and_the_console(configure, server):
    databases = {"other": entry(server, "dbname=template1")}
    proxy = configure(auth_user="postgres", auth_dbname="main", databases=databases, stats_users="odd")
    assert proxy.value("select current_database()", "other", "odd", ODD_PASSWORD) == "template1"
    assert "forebay" in proxy.value("show version", "pgbouncer", "odd", ODD_PASSWORD)


@pytest.mark.parametrize(
    "query", ["select 1 / 0, $1", "select $1", "select $1, 'x' from generate_series(1, 2)"]
)
def test_a_failing_auth_query_admits_nobody(configure, query):
    proxy = configure(auth_user="postgres", auth_query=query)
    assert "password authentication failed" in refusal(proxy, "main", "looked_up", "x")


@pytest.mark.parametrize("auth_type", ["plain", "md5", "scram-sha-256"])
@pytest.mark.parametrize("stored", ["null", "''"])
def test_no_password_matches_one_that_auth_query_leaves_empty(configure, server, auth_type, stored):
    forced = {"forced": entry(server, "dbname=postgres user=app")}
    query = f"select $1::text, {stored}::text"
    users = {"legacy": md5("legacy")}
    proxy = configure(
        auth_type=auth_type, auth_user="postgres", auth_query=query, databases=forced, users=users
    )
    for name in ("ghost", "shade", "wraith"):
        with proxy.raw() as client:
            request = client.start(name, "forced")[1]
            if request[:4] == wire.INT32.pack(10):
                first = b"n,,n=,r=nonce"
                opening = b"SCRAM-SHA-256\0" + wire.INT32.pack(len(first)) + first
                challenge = client.ask(wire.message(b"p", opening))[1][4:]
                nonce, salt, iterations = challenge.split(b",")
                keys = derive("", base64.b64decode(salt[2:]), int(iterations[2:]))
                unproven = b"c=biws," + nonce
                signature = hmac.digest(keys.stored, b",".join([first[3:], challenge, unproven]), "sha256")
                answer = unproven + b",p=" + base64.b64encode(bytes(map(xor, keys.client, signature)))
            else:
                answer = (Password("").md5_response(name, request[4:]) if request[4:] else b"") + b"\0"
            assert sqlstate(client.ask(wire.message(b"p", answer))) == "28P01"


def test_an_outage_is_not_called_a_wrong_password_and_shows_nobodys_existence(configure):
    down = {"down": f"host={HOST} port={free_port()}"}
    proxy = configure(auth_user="postgres", auth_dbname="down", databases=down, server_connect_timeout=0.2)
    seen = {failed_scram(proxy, user, "main")[1] for user in ("app", "looked_up", "nobody")}
    assert len(seen) == 1
    assert sqlstate((b"E", seen.pop()[-1])) == "57P03"


@pytest.mark.parametrize("auth_type", ["any", "trust", "hba"])
def test_a_name_taken_on_trust_does_not_outlast_a_reload_that_wants_proof(
    configure, running, server, auth_type
):
    (running.directory / "hba.conf").write_text("host all all all trust")
    forced = {"main": entry(server, "dbname=postgres user=app")}
    proxy = configure(auth_type=auth_type, auth_hba_file="hba.conf", databases=forced)
    with (
        proxy.connect("main", "postgres", None) as client,
        proxy.connect("pgbouncer", "postgres", None) as console,
    ):
        configure(auth_type=auth_type, auth_hba_file="hba.conf", databases=forced)
        assert client.execute("select session_user").fetchone() == ("app",)
        configure()
        for connection, statement in ((client, "select session_user"), (console, "show version")):
            with pytest.raises(psycopg.OperationalError):
                connection.execute(statement)


def test_a_file_as_a_kubernetes_operator_writes_it(configure, running, server, authority):
    rules = "local pgbouncer pgbouncer peer\n\nhost all all 0.0.0.0/0 md5\nhost all all ::/0 md5\n"
    (running.directory / "hba.conf").write_text(rules)
    proxy = configure(
        databases={"*": entry(server)},
        auth_type="hba",
        auth_hba_file="hba.conf",
        auth_user="postgres",
        auth_dbname="postgres",
        auth_query="SELECT usename, passwd FROM pg_catalog.pg_shadow WHERE usename=$1",
        admin_users="pgbouncer",
        ignore_startup_parameters="extra_float_digits,options",
        server_tls_sslmode="verify-ca",
        server_tls_ca_file=server.ca_file,
        **client_tls(authority, "prefer"),
    )
    assert proxy.value(ENCRYPTED, "template1", "odd", ODD_PASSWORD, sslmode="require") is True
    assert "password authentication failed" in refusal(proxy, "template1", "odd")
    assert "password authentication failed" in refusal(proxy, "pgbouncer", "pgbouncer")


def test_a_verifier_that_is_not_the_servers_says_so_after_the_login(configure, server):
    proxy = configure(users={"clear": verifier(server, "app"), "odd": verifier(server, "app")})
    proxy.command("RECONNECT")
    for user in ("clear", "odd"):
        assert "does not fit the server's" in refusal(proxy, "main", user)


def test_trust_still_needs_a_listed_user(configure):
    proxy = configure(auth_type="trust")
    assert proxy.value("select 1", "main", "app", None) == 1
    assert "authentication failed" in refusal(proxy, "main", "nobody")


def test_hba_with_peer_on_the_unix_socket(configure, running, server):
    (running.directory / "hba.conf").write_text("local all all peer\nhost main app 127.0.0.0/8 scram-sha-256")
    me, forced = getpass.getuser(), {"forced": entry(server, "dbname=postgres user=app")}
    proxy = configure(auth_type="hba", auth_hba_file="hba.conf", users={me: PASSWORD}, databases=forced)
    assert proxy.value("select 1", "forced", me, None, host=proxy.sockets) == 1
    assert "authentication failed" in refusal(proxy, "main", "hashed", host=proxy.sockets)
    assert proxy.value("select 1", "main") == 1
    assert "password authentication failed" in refusal(proxy, "main", "hashed")


@pytest.mark.parametrize(
    "options",
    [
        {"channel_binding": "require"},
        {"channel_binding": "disable"},
        {"sslnegotiation": "direct"},
        {"max_protocol_version": "latest"},
    ],
)
def test_verified_tls_on_both_sides(configure, server, authority, options):
    proxy = configure(
        **client_tls(authority, "require"),
        server_tls_sslmode="verify-full",
        server_tls_ca_file=server.ca_file,
        server_channel_binding="require",
    )
    trusting = {"sslmode": "verify-full", "sslrootcert": authority.directory / "ca.pem"}
    assert proxy.value(ENCRYPTED, "main", "hashed", **trusting, **options) is True
    assert "SSL required" in refusal(proxy, "main")


def test_a_cancel_request_travels_over_tls(configure, server):
    with configure(server_tls_sslmode="require").connect("main", sslmode="require") as client:

        def cancel():
            eventually(
                lambda: server._observe("select 1 from pg_stat_activity where wait_event = 'PgSleep'", [])
            )
            client.cancel_safe()

        with ThreadPoolExecutor() as executor:
            cancelling = executor.submit(cancel)
            with pytest.raises(psycopg.errors.QueryCanceled):
                client.execute("select pg_sleep(30)")
            cancelling.result()


def test_a_server_with_a_strange_certificate_is_refused(configure, authority):
    proxy = configure(server_tls_sslmode="verify-ca", server_tls_ca_file=authority.directory / "ca.pem")
    assert "certificate was refused" in refusal(proxy, "main")


def test_login_by_certificate(configure, authority):
    proxy = configure(auth_type="cert", **client_tls(authority, "verify-full"))
    own = {"sslcert": authority.directory / "app.pem", "sslkey": authority.directory / "app.pem"}
    assert proxy.value("select current_user", "main", "app", None, **own) == "app"
    assert "authentication failed" in refusal(proxy, "main", "hashed", sslmode="require", **own)
    refusal(proxy, "main", sslmode="require")


def test_a_certificate_admits_a_role_that_has_no_password(configure, server, authority):
    certificate = authority.issue_cert("keyed.example", common_name="keyed")
    certificate.private_key_and_cert_chain_pem.write_to_path(path := authority.directory / "keyed.pem")
    path.chmod(0o600)
    forced = {"forced": entry(server, "dbname=postgres user=app")}
    tls = client_tls(authority, "verify-full")
    proxy = configure(auth_type="cert", auth_user="postgres", databases=forced, **tls)
    own = {"sslmode": "require", "sslcert": path, "sslkey": path}
    assert "authentication failed" in refusal(proxy, "forced", "keyed", None, **own)
    with server.admin() as admin:
        admin.execute("create role keyed login")
    assert proxy.value("select 1", "forced", "keyed", None, **own) == 1


def test_a_reload_that_demands_more_tls_disconnects_those_without_it(configure, authority):
    proxy = configure()
    with (
        proxy.connect("main", sslmode="disable") as plain,
        proxy.connect("main", sslmode="require") as secure,
    ):
        configure(**client_tls(authority, "require"))
        assert secure.execute("select 1").fetchone() == (1,)
        configure(**client_tls(authority, "verify-ca"))
        for client in (plain, secure):
            with pytest.raises(psycopg.OperationalError):
                client.execute("select 1")


@pytest.mark.parametrize(
    ("mode", "user", "encrypted"), [("allow", "sealed", True), ("prefer", "bare", False)]
)
def test_the_other_way_is_tried_if_the_servers_rules_refuse_the_first(configure, mode, user, encrypted):
    proxy = configure(server_tls_sslmode=mode, users={user: PASSWORD})
    assert proxy.value(ENCRYPTED, "main", user) is encrypted


def test_no_plain_text_crosses_the_upgrade(configure):
    with configure().raw() as client:
        early = wire.packet(wire.SSL_REQUEST) + wire.startup({b"user": b"app"})
        assert sqlstate(client.ask(early)) == "08P01"


def test_direct_tls_needs_alpn(configure, authority):
    context = ssl.create_default_context()
    authority.configure_trust(context)
    with Raw(context.wrap_socket(configure().raw().socket, server_hostname=HOST)) as client:
        assert sqlstate(client.read()) == "08P01"


def test_gss_is_declined_and_a_newer_protocol_is_negotiated(configure):
    with configure().raw() as client:
        client.socket.sendall(wire.packet(wire.GSS_REQUEST))
        assert client.socket.recv(1) == b"N"
        answer = client.ask(wire.packet(wire.PROTOCOL + 2, b"user\0app\0_pq_.new\0on\0\0"))
        assert answer == (b"v", wire.INT32.pack(wire.PROTOCOL) + wire.INT32.pack(1) + b"_pq_.new\0")
        assert client.read()[0] == b"R"


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (wire.INT32.pack(2**31), "08P01"),
        (b"GET / HTTP/1.1\r\n\r\n", "08P01"),
        (wire.packet(2 << 16), "0A000"),
        (wire.packet(wire.PROTOCOL, b"user\0app"), "08P01"),
        (wire.startup({b"database": b"main"}), "28000"),
        (wire.startup({b"user": b"\xff"}), "22021"),
        (wire.startup({b"user": b"app", b"replication": b"database"}), "0A000"),
        (wire.startup({b"user": b"app"}) + b"p" + wire.INT32.pack(2**20), "08P01"),
        (wire.startup({b"user": b"app"}) + wire.query(b"select 1"), "08P01"),
        (wire.startup({b"user": b"app"}) + wire.message(b"p", b"SCRAM-SHA-256\0\0\0\0\1?"), "08P01"),
        (wire.startup({b"user": b"app"}), "57014"),
    ],
    ids=range(11),
)
def test_bad_openings_get_an_error_and_are_closed(configure, data, expected):
    with configure(client_login_timeout=0.1 if expected == "57014" else 60).raw() as client:
        client.socket.sendall(data)
        assert sqlstate(list(iter(client.read, None))[-1]) == expected


def test_a_client_that_stalls_before_or_in_the_tls_handshake_is_closed(configure):
    proxy = configure(client_login_timeout=0.1)
    for opening in (b"", b"\x16\x03", wire.packet(wire.SSL_REQUEST)):
        with proxy.raw() as client:
            client.socket.sendall(opening)
            assert list(iter(client.read, None)) == []


def test_names_cannot_forge_a_line_of_the_log(configure, server):
    proxy = configure(databases={"*": entry(server, "dbname=postgres")})
    assert proxy.value("select 1", "x\nforged \x1b[2J") == 1
    assert "x\\nforged \\x1b[2J" in proxy.log
    assert "\x1b" not in proxy.log


@pytest.mark.parametrize(
    "limit", ["max_client_conn", "max_db_client_connections", "max_user_client_connections"]
)
def test_limits_on_clients_spare_the_console_and_ignore_silent_strangers(configure, limit):
    proxy = configure(**{limit: 1})

    def is_empty():
        return proxy.row("LISTS", list="used_clients")["items"] == 1

    eventually(is_empty)
    with proxy.raw(), proxy.connect("main"):
        assert f"no more connections allowed ({limit})" in refusal(proxy, "main")
    eventually(is_empty)
    assert proxy.value("select 1", "main") == 1


def test_startup_parameters(configure, server):
    proxy = configure(
        databases={"main": entry(server, "dbname=postgres timezone=Asia/Tokyo")},
        ignore_startup_parameters="Options",
        application_name_add_host=1,
    )
    with proxy.connect("main", options="-c work_mem=77kB", application_name="shop") as client:
        assert client.execute("show timezone").fetchone() == ("Asia/Tokyo",)
        assert client.execute("show work_mem").fetchone() != ("77kB",)
        assert re.fullmatch(rf"shop - {HOST}:\d+", client.execute("show application_name").fetchone()[0])


async def test_keys_are_derived_once_and_off_the_loop(monkeypatch):
    threads = []

    def counted(*arguments):
        threads.append(threading.current_thread())
        return derive(*arguments)

    monkeypatch.setattr("forebay._proxy.passwords.derive", counted)
    password = Password("text")
    assert await password.keys(b"salt" * 4, 4096) == await password.keys(b"salt" * 4, 4096)
    assert len(threads) == 1
    assert threads != [threading.current_thread()]


@contextmanager
def scripted_server(*answers):
    """It sends each answer after reading what has come."""

    def serve():
        with listener.accept()[0] as connection:
            for answer in answers:
                connection.recv(65536)
                connection.sendall(answer)
            connection.recv(65536)

    with socket.create_server((HOST, 0)) as listener:
        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        yield listener.getsockname()[1]


@pytest.mark.parametrize(
    ("mode", "answers", "message"),
    [
        ("require", [b"N"], "does not offer TLS"),
        ("require", [b"S" + wire.authentication(0)], "unencrypted data"),
        (
            "disable",
            [wire.authentication(10, b"SCRAM-SHA-256\0\0"), wire.authentication(0)],
            "left out a step",
        ),
        ("disable", [wire.authentication(7)], "other than a password"),
    ],
)
async def test_a_server_that_breaks_the_rules_is_refused(mode, answers, message):
    with scripted_server(*answers) as port, pytest.raises(wire.WireError, match=message):
        destination = Destination("a", HOST, port, "a", "app", credentials=Password(PASSWORD))
        await Dialer(ProxyConfig(server_tls=Tls(mode))).dial(destination)


async def test_verify_full_checks_the_name_and_verify_ca_does_not(server):
    # The certificate names 127.0.0.1, and this is another spelling of that address.
    destination = Destination("a", "127.1", server.port, "postgres", "app", credentials=Password(PASSWORD))
    session = await Dialer(ProxyConfig(server_tls=Tls("verify-ca", str(server.ca_file)))).dial(destination)
    session.transport.abort()
    with pytest.raises(wire.WireError, match="certificate was refused"):
        await Dialer(ProxyConfig(server_tls=Tls("verify-full", str(server.ca_file)))).dial(destination)
