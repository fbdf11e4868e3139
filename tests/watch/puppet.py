"""A process that runs the Python it is sent, a JSON string a line, and answers with the value of `result`."""

import json
import sys

names = {"__name__": "puppet"}
for line in sys.stdin:
    exec(json.loads(line), names)
    print(json.dumps(names.pop("result", None)), flush=True)
