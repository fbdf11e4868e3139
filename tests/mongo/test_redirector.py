"""The example, in a short form."""

import re

from click.testing import CliRunner

from examples.redirector.__main__ import main


def test_the_example_shows_the_outage_and_the_cure(mongo):
    arguments = [
        "--url",
        mongo.url(user="root"),
        "--organisations=16",
        "--size=4",
        "--clicks=8",
        "--views=12",
    ]
    output = CliRunner().invoke(main, arguments, catch_exceptions=False).output
    rows = {
        label: [float(figure.split()[0]) for figure in figures]
        for label, *figures in (re.split(r"\s{2,}", line) for line in output.splitlines()[3:])
    }
    for label, cured in (("lookups a click", 1), ("clients evicted", 0), ("unrelated requests failed", 0)):
        assert rows[label][0] > rows[label][1] == cured
    assert rows["clicks failed"][1] == 0
    assert int(re.search(r"unrelated.* of (\d+)$", output, re.MULTILINE)[1]) >= 12
    assert rows["most sockets on the server"][1] <= 4
