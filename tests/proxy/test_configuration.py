"""What the proxy makes of its files and its command line."""

import importlib.util
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from forebay import ConfigError
from forebay._cli import main
from forebay._extras import how_to_install
from forebay._proxy import hba, service, settings
from forebay._proxy.ini import read_ini
from forebay._proxy.passwords import Password
from forebay._proxy.summary import DEFAULTS, shown
from forebay._proxy.url import from_url
from testbed.postgres import PgBouncer

USERS = '"app" "hunter2"\n"report" "md5' + "0" * 32 + '"\n'
INI = """\
[databases]
shop = host=db1 port=6000 dbname=shop_live pool_size=5 reserve_pool=2
"a ""b" = host=db2 user=one password='it''s a ; secret' connect_query='set x.y = ''z''' timezone=UTC
* = host=db3 pool_mode=statement
[users]
report = pool_mode=session max_user_connections=3
[pgbouncer]
auth_file = userlist.txt
pool_mode = transaction
admin_users = app, report
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text, users=USERS, **overrides):
        for name, content in (("p.ini", text), ("userlist.txt", users)):
            Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_ini("p.ini", overrides)

    return read


def test_entries_users_and_the_fallback(read):
    config = read(INI)
    shop = config.destination(config.database("shop"), "app")
    assert (shop.host, shop.port, shop.dbname, shop.mode) == ("db1", 6000, "shop_live", "transaction")
    assert (shop.pool_size, shop.listed) == (7, True)
    quoted = config.database('a "b')
    assert (quoted.password, quoted.connect_query) == ("it's a ; secret", "set x.y = 'z'")
    assert quoted.parameters == (("timezone", "UTC"),)
    other = config.destination(config.database("other"), "app")
    assert (other.host, other.dbname, other.mode, other.listed) == ("db3", "other", "statement", False)
    report = config.destination(config.database("other"), "report")
    assert (report.mode, report.max_user_connections) == ("session", 3)
    assert config.database("x" * 64) is None
    assert not re.search("hunter2|secret", repr(config))


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", " \t\n\n  ; a comment\n\t"),
        lambda text: text.replace("[pgbouncer]", "[ PgBouncer ]").replace("pool_mode = t", "POOL_MODE=T"),
        lambda text: text.replace("= transaction", '= "transaction"  ; busy').replace("pool=2", "pool=2 # x"),
        str.rstrip,
    ],
)
def test_files_as_people_save_them(read, respell):
    assert read(respell(INI), respell(USERS)) == read(INI)


def test_include_continues_the_section_and_may_not_loop(read):
    Path("more.ini").write_text("extra = host=db4\n")
    assert read(INI.replace("[users]", "%include more.ini\n[users]")).database("extra").host == "db4"
    with pytest.raises(ConfigError, match=r"p.ini:11: %include runs in a circle"):
        read(INI + "%include p.ini")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("pool_mod = session", "unknown setting 'pool_mod'.*did you mean pool_mode"),
        ("pool_mode = sesion", "set it to one of session, transaction, statement"),
        ("query_timeout = 5s", "without a unit"),
        ("max_client_conn = 1,000", "whole number"),
        ("tcp_keepcnt = 500", "from 0 to 127"),
        ("tcp_keepidle = 7200000", "from 0 to 32767"),
        ("stats_users = a ; b", "comment on a line of its own"),
        ("auth_type = pam", "pam is not supported.*weaken security"),
        ("auth_type = ldap", "ldap is not supported"),
        ("auth_ident_file = x", "weaken security"),
        ("auth_type = hba", "needs auth_hba_file"),
        ("auth_type = cert", "needs client_tls_sslmode"),
        ("auth_file = absent.txt", "cannot read absent.txt"),
        ("%include absent.ini", "cannot read absent.ini"),
        ("[database]", "unknown section"),
        ("hunter2", "write name = value"),
    ],
)
def test_a_bad_setting_names_its_line_and_the_mend(read, line, message):
    with pytest.raises(ConfigError, match=f"^p.ini:11: .*{message}"):
        read(INI + line)


@pytest.mark.parametrize(
    "text",
    [
        "password=hunter2 hunter2",
        "password='hunter2",
        "password=a hunter2=b",
        "postgresql://app:hunter2@db/x",
        "password=SCRAM-SHA-256$hunter2",
        "host=a,b password=hunter2",
        "host= password=hunter2",
    ],
)
def test_a_bad_entry_is_refused_without_its_password(read, text):
    with pytest.raises(ConfigError, match="^p.ini:2: ") as caught:
        read(f"[databases]\nshop = {text}\n[pgbouncer]")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "line", [b"app hunter2", b'"app","hunter2"', b'"app" "hunter2', b'"app" "hunter2\xe9"', b'"" "hunter2"']
)
def test_a_bad_user_line_is_refused_without_its_password(read, line):
    with pytest.raises(ConfigError, match="^userlist.txt:2: ") as caught:
        read(INI, b'"a" "b" ""\n' + line)
    assert "hunter2" not in str(caught.value)


def test_a_harmless_setting_that_is_not_supported_is_named(read):
    assert "p.ini:11: pkt_buf is not supported, and is ignored" in read(INI + "pkt_buf = 8192").notes[0]


@pytest.mark.parametrize(
    ("databases", "more", "budget"),
    [
        ("a = user=x\nb = user=x pool_size=5", "reserve_pool_size = 1", 27),
        ("a =", "", 40),
        ("a =\nb =", "max_db_connections = 7", 14),
        ("* =", "max_user_connections = 15", 30),
        ("* = user=x", "[users]\nx = max_user_connections=30", 30),
        ("a =", "auth_user = app\nmax_db_connections = 9", 9),
        ("* =", "", 90),
        ("* =", "max_db_connections = 200", 200),
        ("* =\na = user=x pool_size=100", "", 120),
        ("* =", "auth_user = app\nmax_user_connections = 5", 90),
        ("* =", "max_connections = 12", 12),
    ],
)
def test_the_budget_of_a_file(read, databases, more, budget):
    text = f"[databases]\n{databases}\n[pgbouncer]\nauth_file = userlist.txt\n{more}"
    assert read(text).max_connections == budget
    assert read(text, max_connections=3).max_connections == 3


def test_every_setting_of_pgbouncer_is_known_and_has_its_default(postgres):
    with PgBouncer(postgres, "session") as peer, peer.admin() as console:
        defaults = {name: default for name, _, default, _ in console.execute("SHOW CONFIG")}
    assert defaults.keys() <= {*settings.GENERAL, *settings.IGNORED, *settings.GUARDS}
    other_on_purpose = {"listen_backlog", "server_tls_sslmode", "max_prepared_statements"}
    spelled_otherwise = {"auth_query", "unix_socket_mode", "client_tls_ciphers", "server_tls_ciphers"}
    for name in (defaults.keys() & settings.GENERAL.keys()) - other_on_purpose - spelled_otherwise:
        if defaults[name] is not None:
            assert shown(DEFAULTS, name) == defaults[name], name


def test_the_stock_file_is_read_also_with_its_examples_switched_on(read):
    stock = Path("/usr/share/doc/pgbouncer/examples/pgbouncer.ini")
    if not stock.exists():
        pytest.skip("Debian's pgbouncer is not installed")
    assert read(stock.read_text(), auth_file="userlist.txt").listen_addr == ("localhost",)
    switched_on = re.sub(r"(?m)^; ?(?=[\w*]+ =)(?!.*<system)", "", stock.read_text())
    assert read(switched_on, auth_file="userlist.txt").database("forcedb").user == "baz"


def test_a_file_as_images_and_buildpacks_write_it(read):
    config = read(
        "######## generated ########\n[pgbouncer]\nlisten_addr=0.0.0.0\nunix_socket_dir = \n"
        "unix_socket_mode=0777\nauth_file=userlist.txt\nclient_tls_ciphers=fast\nmin_pool_size = 0\n"
        "server_tls_ciphers = HIGH:!ADH:!MD5:@STRENGTH\nignore_startup_parameters = \n"
        "[databases]\ndb1= host=one dbname=d1 port=5432\n*=host=two port=5432 auth_user=app\n"
    )
    service.check(config)
    assert (config.database("db1").host, config.database("db2").auth_user) == ("one", "app")
    assert not any("min_pool_size" in note for note in config.notes)


def test_the_files_of_tls_that_is_switched_off_need_not_exist(read):
    for side in ("client", "server"):
        service.check(read(f"{INI}{side}_tls_sslmode = disable\n{side}_tls_cert_file = absent.pem"))


def test_timeouts_of_single_entries_are_named_and_do_not_refuse_the_start(read):
    text = INI.replace("reserve_pool=2", "server_lifetime=60").replace("=session", "=session query_timeout=5")
    assert [note.split()[:2] for note in read(text).notes[:2]] == [
        ["p.ini:2:", "server_lifetime"],
        ["p.ini:6:", "query_timeout"],
    ]


def test_hba_rules_apply_in_order(tmp_path):
    path = tmp_path / "hba.conf"
    path.write_text(
        "local all all peer\n"
        'host "all",shop  bob 10.0.0.0 255.0.0.0 reject # no more\n'
        "hostssl sameuser all 10.0.0.0/8 md5\n"
        "hostnossl all all ::1/128 password\n"
    )
    rules = hba.read_rules(str(path), None)
    assert hba.methods(rules, None, False, "shop", "bob")[0] == "peer"
    assert hba.methods(rules, "10.1.1.1", True, "shop", "bob") == ("reject", "md5")
    assert hba.methods(rules, "10.1.1.1", True, "bob", "bob")[0] == "md5"
    assert hba.methods(rules, "10.1.1.1", False, "bob", "bob") == ("reject", "reject")
    assert hba.methods(rules, "::1", False, "shop", "bob")[0] == "plain"


@pytest.mark.parametrize(
    "rule",
    [
        "host all +staff all md5",
        "host all all all ldap",
        "host all all example.org md5",
        "hostssl all all all md5 clientcert=verify-full",
        "host all all 10.0.0.0 255.0.255.0 md5",
        'host all "bob all md5',
    ],
)
def test_an_hba_rule_that_would_be_misread_is_refused(tmp_path, rule):
    (tmp_path / "hba.conf").write_text(rule)
    with pytest.raises(ConfigError, match="hba.conf:1: "):
        hba.read_rules(str(tmp_path / "hba.conf"), None)


def test_a_url_serves_its_database_or_a_pattern_or_all():
    def dbname(path, name):
        database = from_url(f"postgresql://app:pw@db{path}", {}).database(name)
        return database and database.dbname

    assert (dbname("/shop", "shop"), dbname("/shop", "other")) == ("shop", None)
    assert (dbname("/t_{tenant}", "acme"), dbname("", "acme")) == ("t_acme", "acme")


def test_a_url_gives_safe_defaults_and_its_tls():
    password = "md5" + "a" * 32
    config = from_url(f"postgresql://app:{password}@[::1]:7/?sslmode=require&sslrootcert=ca.pem", {})
    assert (config.listen_addr, config.auth_type) == (("127.0.0.1",), "scram-sha-256")
    assert (config.server_tls.sslmode, config.server_tls.ca_file) == ("verify-ca", "ca.pem")
    assert (config.database("x").host, config.database("x").port) == ("::1", 7)
    assert Password(config.passwords["app"]).is_text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either one pgbouncer.ini"),
        (["postgresql://app:hunter2@db/"], "with --url"),
        (["--url", "postgresql://app@db/"], "the URL has no password"),
        (["--url", "mysql://app:hunter2@db/"], "only PostgreSQL"),
        (["--url", "postgresql://app:hunter2@db/?sslcrl=x"], "does not support the URL's option 'sslcrl'"),
        (["--url", "postgresql://app:hunter2@db/", "--max-connections", "0"], "whole number from 1"),
        (["--url", "postgresql://app:hunter2@db/", "--set", "client_tls_sslmode=require"], "cert_file"),
        (["--url", "postgresql://app:hunter2@db/?sslmode=verify-ca"], "sslrootcert"),
        (["--url", "postgresql://app:hunter2@db/", "--set", "server_tls_sslmode=verify-ca"], "ca_file"),
        (["--url", "postgresql://app:hunter2@db/", "--fleet-url", "redis://cache"], "fleet_max_connections"),
    ],
)
def test_the_command_refuses_what_cannot_work(arguments, message):
    result = CliRunner().invoke(main, ["proxy", "--check", *arguments], env={"PGPASSWORD": None})
    assert result.exit_code != 0
    assert message in result.output
    assert "hunter2" not in result.output


def test_check_prints_the_meaning_and_no_password(read):
    read(INI)
    output = CliRunner().invoke(main, ["proxy", "p.ini", "--check"]).output
    assert "database shop: host=db1 port=6000 dbname=shop_live pool_size=5 reserve_pool_size=2" in output
    assert not re.search("hunter2|secret", output)


def test_a_missing_extra_is_named(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "scramp" else find(name))
    assert how_to_install("proxy") in CliRunner().invoke(main, ["proxy", "p.ini"]).output
