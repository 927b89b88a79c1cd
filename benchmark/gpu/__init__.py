"""Check plainrl on this machine's GPUs, or rehearse that on a CPU: `python -m benchmark.gpu`."""

import time

STARTED = time.monotonic()  # before the slow imports, which count against the time limit
