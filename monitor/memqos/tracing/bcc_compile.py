"""Compiles with bcc and prints the programs' instructions.

This runs as a script under the distribution's Python, which is the one that has bcc, and exits so
that the compiler's memory goes with it. It loads nothing.
"""

import json
import sys

from bcc import BPF

request = json.load(sys.stdin)
module = BPF(text=request["source"], cflags=request["flags"])
json.dump({name: module.dump_func(name).hex() for name in request["programs"]}, sys.stdout)
