"""A relay in its own process, so that it does not share an interpreter with a benchmark.

Prints the port that it listens on, then runs until it is signalled.
"""

import argparse
import signal

from testbed.relay import Relay

parser = argparse.ArgumentParser(prog="python -m testbed.relay", description=__doc__)
parser.add_argument("port", type=int, help="the loopback port to relay to")
parser.add_argument("--latency", type=float, default=0.0, help="seconds added to each round trip")
arguments = parser.parse_args()

with Relay(arguments.port, latency=arguments.latency, record=False) as relay:
    print(relay.port, flush=True)
    signal.pause()
