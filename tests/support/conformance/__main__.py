"""Runs the checks against a proxy.

Usage, in tests/: python -m support.conformance [--only NAME,...] -- CMD ...

CMD must stay in the foreground and contain the placeholders {listen}
(host:port) and {upstream} (http://host:port). It is started in front of a
raw-socket upstream that each check scripts for itself, with
OTEL_EXPORTER_OTLP_ENDPOINT pointing at a sink that discards what it gets.

Prints one line per check, then 'N passed, N failed'; exits 1 on any failure.
Needs Linux (memory is read from /proc) and the standard library only.
"""

import argparse
import resource
import signal
import sys
import time

from ..raw_http import Failure, require
from .checks import CHECK_SECONDS, CHECKS
from .rig import Rig

TOTAL_SECONDS = 42  # The whole run, not counting shutdown.


def out_of_time(*_):
    raise Failure("ran out of time")


def run_check(rig, name, deadline):
    started = time.monotonic()
    try:
        rig.require_running()
        require(started < deadline, f"not run: the {TOTAL_SECONDS} s for the whole run are spent")
        signal.setitimer(signal.ITIMER_REAL, min(CHECK_SECONDS, deadline - started))
        try:
            passed, note = True, CHECKS[name](rig)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except Failure as failure:
        passed, note = False, str(failure)
    except Exception as error:
        passed, note = False, f"{type(error).__name__}: {error}"
    rig.end_check()
    verdict = "PASS" if passed else "FAIL"
    print(f"{verdict} {name:26}{time.monotonic() - started:5.2f}s  {note or ''}".rstrip(), flush=True)
    return passed


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="checks:\n  " + "\n  ".join(CHECKS),
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("--only", metavar="NAME,...", type=lambda text: text.split(","), default=list(CHECKS))
    parser.add_argument("command", nargs="+", metavar="CMD")
    args = parser.parse_args()
    if unknown := [name for name in args.only if name not in CHECKS]:
        parser.error(f"unknown checks: {', '.join(unknown)}")
    for placeholder in ("{listen}", "{upstream}"):
        if not any(placeholder in word for word in args.command):
            parser.error(f"CMD must contain {placeholder}")
    return args


def main():
    args = parse_arguments()
    deadline = time.monotonic() + TOTAL_SECONDS
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 16_384)), hard))
    signal.signal(signal.SIGALRM, out_of_time)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))

    passed, rig = 0, None
    try:
        rig = Rig(args.command)
        rig.wait_until_serving(CHECK_SECONDS)
    except (Failure, OSError) as error:
        print(f"FAIL startup: {error}", flush=True)
    else:
        passed = sum(run_check(rig, name, deadline) for name in args.only)
    finally:
        if rig:
            if not passed or rig.process.poll() is not None:
                print(rig.output(), end="", file=sys.stderr)
            rig.stop()
    failed = len(args.only) - passed
    print(f"{passed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
