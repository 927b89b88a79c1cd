"""Start the clock before anything that can hang."""

import faulthandler
import time

import tyro

from benchmark.gpu.flags import Args

if __name__ == "__main__":
    started, args = time.monotonic(), tyro.cli(Args)
    # A driver or an import can hang this process too. Then this shows where, and exits with 1.
    faulthandler.dump_traceback_later(max(args.time_limit - 1, 1), exit=True)
    from benchmark.gpu.report import main

    main(args, started)
