import argparse
import logging
import random
import sys

from tests import soak

parser = argparse.ArgumentParser(prog="python -m tests.soak", description=soak.__doc__)
parser.add_argument("--seconds", type=float, default=300)
parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
arguments = parser.parse_args()

logging.basicConfig(level=logging.ERROR)
print(f"soaking for {arguments.seconds:g} s with --seed {arguments.seed}", flush=True)
problems, counts = soak.soak(arguments.seconds, arguments.seed)
for name, count in sorted(counts.items()):
    print(f"{count:>10,} {name}")
print(*problems[:20], f"{len(problems)} problems", sep="\n")
sys.exit(bool(problems))
