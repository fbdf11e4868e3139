import json
import re
import socket
from contextlib import ExitStack

import pymongo
import pytest

import forebay
import testbed
from forebay._examine import sessions
from testbed import eventually
from tests.examine.conftest import codes, look, statements, table, text_of


def test_a_healthy_server(mongo):
    with pymongo.MongoClient(mongo.url(), appname="examined", maxPoolSize=1) as client:
        client.admin.command("ping")
        found = look(mongo.url("tenant_{tenant}", "root") + "&maxPoolSize=50")
    assert (found.findings, found.unseen) == ([], [])
    assert "examined" in [row["application"] for row in table(found, "Connections by application")]
    assert table(found, "serverStatus connections")[0]["totalCreated"] >= 4


def test_a_client_for_each_request(mongo, meanwhile):
    def requests():
        for _ in range(15):
            with mongo.members[0].client() as client:
                client.admin.command("ping")

    meanwhile(requests)
    [finding] = look(mongo.url(user="root")).findings
    assert (finding.code, finding.figures["created"] >= 30) == ("pool-per-request", True)


def test_a_long_operation_shows_without_its_values(mongo, monkeypatch, background):
    monkeypatch.setattr(sessions, "LONG_STATEMENT", 0)
    with mongo.admin() as client, client.start_session() as session:
        client.examined.slow.insert_one({})
        query = {"$where": "sleep(30000) || 'hunter2'"}
        background(lambda: client.examined.slow.find_one(query, session=session))
        found = eventually(lambda: (seen := look(mongo.url(user="root"))).advice and seen)
        client.admin.command("killSessions", [session.session_id])
        client.drop_database("examined")
    assert "find examined.slow" in found.advice[0].summary
    assert "hunter2" not in text_of(found)


def test_the_grant_that_it_names_shows_what_was_hidden(mongo):
    mongo.create_user('examine "r"', database="examined")
    found = look(mongo.url(user='examine "r"'))
    [grant] = statements(found.unseen)
    assert "counts of connections" in found.unseen[0].what
    user, role = re.search(r'ToUser\((".*"), \[\{role: "(\w+)"', grant).groups()
    with mongo.admin() as client:
        client.admin.command("grantRolesToUser", json.loads(user), roles=[role])
    found = look(mongo.url(user='examine "r"'))
    assert (found.unseen, len(table(found, "Limits"))) == ([], 1)


def test_a_wrong_password_and_no_login(mongo):
    with pytest.raises(forebay.Error, match="Authentication failed"):
        look(mongo.url().replace(testbed.PASSWORD, "wr0ng"))
    with pytest.raises(forebay.Error, match="clusterMonitor"):
        look(f"mongodb://127.0.0.1:{mongo.port}")


def test_an_idle_transaction(mongo_replica_set, monkeypatch):
    monkeypatch.setattr(sessions, "LONG_IDLE", 0)
    with mongo_replica_set.admin() as client, client.start_session() as session:
        session.start_transaction()
        client.examined.notes.find_one({"secret": "hunter2"}, session=session)
        found = look(mongo_replica_set.url(user="root"))
        assert codes(found) == ["idle-in-transaction"]
        assert str(session.session_id["id"].as_uuid()) in found.findings[0].remedy
    assert "hunter2" not in text_of(found)
    assert "members" in found.unseen[0].what


def test_a_server_that_fills_and_refuses(meanwhile):
    server = testbed.Mongo()
    member = server.members[0]
    command = member._command
    member._command = lambda: [*command(), "--maxConns=40"]

    def flood():
        sockets = [
            stack.enter_context(socket.create_connection((member.host, member.port))) for _ in range(45)
        ]
        eventually(lambda: sockets[-1].recv(1) == b"")

    meanwhile(flood)
    with server, ExitStack() as stack:
        near, refused = look(server.url(user="root")).findings
        flood()
        with pytest.raises(forebay.Error, match="no connection to spare"):
            look(server.url(user="root"))
    assert (near.code, near.figures["usable"]) == ("server-limit", 40)
    assert refused.figures["refused"] >= 5
