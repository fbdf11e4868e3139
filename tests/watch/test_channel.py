import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from forebay._observe import channel
from forebay._observe.channel.places import SocketFiles, chosen_place, private_directory
from forebay._observe.channel.reader import call
from testbed.waiting import eventually
from tests.watch.conftest import POOL, QUERY

NOBODY = 65534
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs abstract sockets or /proc")
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
FORK = """
import os, signal
ready, tell = os.pipe()
if not (result := os.fork()):
    {work}
    os.write(tell, b".")
    signal.pause()
os.read(ready, 1)
"""


def heard(place=None):
    place = place or chosen_place()
    return {address.pid: answer for address, answer in call(place, place.addresses(), 20).answers.items()}


@pytest.fixture(params=["the default", "files"])
def anywhere(request, namespace):
    """A place, and the code that makes a process listen there."""
    if request.param != "files":
        yield chosen_place(), ""
        return
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # a socket's path has about 100 bytes
        prelude = (
            "from pathlib import Path; from forebay._observe import channel\n"
            f"channel.chosen_place = lambda: channel.places.SocketFiles({namespace!r}, Path({short!r}))\n"
        )
        yield SocketFiles(namespace, Path(short)), prelude


@pytest.mark.parametrize("end", ["exit", "kill -9"])
def test_a_process_answers_and_leaves_nothing(puppet, anywhere, end, tmp_path):
    place, prelude = anywhere
    app = puppet(prelude + POOL, flags=["-W", "error", "-X", "dev"], stderr=subprocess.PIPE)
    assert len(heard(place)[app.pid]["pools"]) == 1
    (address,) = place.addresses()
    if end == "kill -9":
        app.process.kill()
    assert app.process.communicate()[1] == ""
    if end == "kill -9":
        assert place.addresses() == []
    assert not os.path.lexists(address.where.lstrip("\0"))
    assert place.addresses() == list((tmp_path / "tmp").iterdir()) == []


def test_a_child_has_its_own_channel_and_does_not_keep_its_parents(puppet, anywhere):
    place, prelude = anywhere
    parent = puppet(prelude + POOL)
    worker = parent(FORK.format(work=QUERY))
    parent(FORK.format(work="pass"))
    answers = heard(place)
    assert answers.keys() == {parent.pid, worker}
    assert answers[worker]["process"]["service"] == answers[parent.pid]["process"]["service"]
    parent.process.kill()
    parent.process.wait()
    assert [address.pid for address in place.addresses()] == [worker]


def test_a_fork_that_runs_no_hooks_is_noticed(puppet):
    parent = puppet(f"import os, threading; os.register_at_fork = lambda **hooks: None; {POOL}")
    worker = parent(FORK.format(work=QUERY))
    assert heard().keys() == {parent.pid, worker}


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_spawned_workers_are_one_service(launch, tmp_path, tmp_path_factory, method):
    script = tmp_path / "spawning.py"
    script.write_text(
        "import multiprocessing, os, signal\n"
        f"def work():\n    URL = os.environ['URL']; {POOL}; signal.pause()\n"
        "if __name__ == '__main__':\n"
        f"    for _ in range(2): multiprocessing.get_context({method!r}).Process(target=work).start()\n"
    )
    launch(script, env={"TMPDIR": str(tmp_path_factory.mktemp("t"))})  # a socket's path must be short
    eventually(lambda: len(heard()) == 2, 40)
    assert (
        len({(each["process"]["service"], each["process"]["application"]) for each in heard().values()}) == 1
    )


BLOCKED = {
    "asyncio": """
import asyncio, forebay, time
async def main():
    pool = forebay.AsyncPool(URL)
    async with pool.connection("acme"):
        print(0, flush=True)
        time.sleep(100)
asyncio.run(main())
""",
    "gevent": """
from gevent import monkey; monkey.patch_all()
import forebay
pool = forebay.Pool(URL)
with pool.connection("acme"):
    print(0, flush=True)
    monkey.get_original("time", "sleep")(100)
""",
}


@pytest.mark.parametrize("loop", BLOCKED)
def test_it_answers_while_the_loop_is_blocked(puppet, loop):
    app = puppet(BLOCKED[loop])
    assert len(heard()[app.pid]["pools"]) == 1


def test_readers_that_stall_or_vanish_hold_up_nobody(puppet):
    app = puppet(POOL + "; import signal; signal.signal(signal.SIGPIPE, signal.SIG_DFL)")
    app("from forebay._observe import channel; channel.snapshot = lambda: 'x' * 2_000_000")
    (address,) = chosen_place().addresses()
    readers = [socket.socket(socket.AF_UNIX) for _ in range(50)]
    for reader in readers:
        reader.connect(address.where)
    assert len(heard()[app.pid]) == 2_000_000
    for reader in readers:
        reader.close()
    assert len(heard()[app.pid]) == 2_000_000
    app(QUERY)


def test_a_frozen_process_is_silent_and_answers_again_later(puppet):
    app, place = puppet(), chosen_place()
    app.freeze()
    assert len(call(place, place.addresses() * 100, 0.05).silent) == 100  # more than its backlog holds
    app.process.send_signal(signal.SIGCONT)
    eventually(heard)


def test_a_descriptor_that_the_application_took_over_is_left_alone(puppet):
    app = puppet(POOL)
    app("""
        import os, socket
        from forebay._observe import channel
        number = channel._servers[os.getpid()]._listener.fileno()
        own = socket.create_server(("127.0.0.1", 0))
        os.dup2(own.fileno(), number)
        client = socket.create_connection(own.getsockname())
    """)
    assert heard() == {}
    assert app("own.settimeout(20); result = own.accept()[1] == client.getsockname()")


def test_it_can_be_switched_off_and_namespaces_are_apart(puppet):
    off = puppet(env={"FOREBAY_CHANNEL": "off"})
    assert off("from forebay._observe import channel; result = len(channel._servers)") == 0
    puppet(env={"FOREBAY_CHANNEL": f"other-{os.getpid()}"})
    assert heard() == {}


def test_a_pool_works_when_there_is_nowhere_to_listen(puppet):
    app = puppet(
        "from pathlib import Path; from forebay._observe import channel\n"
        f"channel.chosen_place = lambda: channel.places.SocketFiles('', Path('/dev/null'))\n{POOL}",
        stderr=subprocess.PIPE,
    )
    assert "cannot see this process" in app.process.communicate()[1]
    assert app.process.returncode == 0


@linux
@as_root
def test_neither_end_talks_to_another_user(puppet):
    ours = puppet()
    (address,) = chosen_place().addresses()
    other = puppet(f"import os, socket; os.setuid({NOBODY})")
    planted = address.where.replace(f".{ours.pid}.", f".{other.pid}.")
    read = f"s = socket.socket(socket.AF_UNIX); s.connect({address.where!r}); result = len(s.recv(100))"
    assert other(read) == 0
    other(f"fake = socket.socket(socket.AF_UNIX); fake.bind({planted!r}); fake.listen()")
    place = chosen_place()
    replies = call(place, place.addresses(), 20)
    assert len(place.addresses()) == 2
    assert (list(replies.answers), replies.silent) == ([address], [])
    other("fake.listen(0)")  # so that the next call finds its backlog full
    assert call(place, place.addresses(), 20).silent == []


@pytest.mark.parametrize("fault", ["link", "open to others", pytest.param("another's", marks=as_root)])
def test_a_planted_directory_is_refused(tmp_path, fault):
    directory = private_directory(tmp_path)
    if fault == "link":
        directory.symlink_to(directory.rename(tmp_path / "elsewhere"))
    elif fault == "another's":
        os.chown(directory, NOBODY, NOBODY)
    else:
        directory.chmod(0o733)
    for use in (SocketFiles.addresses, lambda place: place.claim(channel.identity())):
        with pytest.raises(PermissionError, match="this user's alone"):
            use(SocketFiles("", tmp_path))
