"""Meet a huge line with 300 MB to spare: python -m tests.jobs.huge_line_job SINK CASE PATH."""

import re
import resource
import sys
from pathlib import Path

import numpy as np

import rlmetrics as rlm

kind = getattr(rlm, sys.argv[1])
case = sys.argv[2]
path = Path(sys.argv[3])

row = {"a": 1}
kind(path)(row, 1)
if case == "stored line":
    with open(path, "r+b") as file:
        file.truncate(500_000_000)
elif case == "text":
    row = {"a": "x" * 100_000_000}
elif case == "array":
    row = {"a": np.full(10_000_000, 1 / 3)}
else:
    kind(path)({"a": 'a"' * 10_000_000}, 1)
size = path.stat().st_size

in_use = 1024 * int(re.search(r"VmSize:\s*([0-9]+)", Path("/proc/self/status").read_text())[1])
resource.setrlimit(resource.RLIMIT_AS, (in_use + 300_000_000, resource.RLIM_INFINITY))
try:
    kind(path)(row, 2)
    print("continued")
except ValueError as error:
    assert path.stat().st_size == size
    print(error)
