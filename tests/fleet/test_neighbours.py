import os
import subprocess

from forebay._fleet.neighbours import has_died, machine_of, own_mark
from forebay._observe.channel.processes import _STARTED, _stat
from tests.fleet.conftest import needs_neighbours

pytestmark = needs_neighbours


def test_a_process_is_dead_before_it_is_reaped_and_after():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        mark = f"{machine_of(own_mark())}:{child.pid}:{_stat(child.pid)[_STARTED]}"
        assert not has_died(mark)
        child.kill()
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        assert has_died(mark)
    assert has_died(mark)


def test_a_process_is_dead_though_another_has_its_id():
    assert not has_died(own_mark())
    assert has_died(own_mark() + "0")
