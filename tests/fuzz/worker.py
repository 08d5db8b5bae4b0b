"""Judges cases in another process, so that a segmentation fault or an endless loop is a verdict like any other."""

import gc
import multiprocessing
import signal
import warnings

from fuzz.verdict import ROUTES, Verdict

_CASES_A_PROCESS = 500


class Worker:
    def __init__(self, cpu_seconds=15):
        self._cpu_seconds = cpu_seconds
        self._process = self._pipe = None
        self._served = 0

    def judge(self, case, routes=ROUTES):
        if self._served % _CASES_A_PROCESS == 0:
            self._start()
        self._served += 1
        self._pipe.send((case, routes))
        try:
            return self._pipe.recv()
        except EOFError:
            self._process.join()
            code, self._served = self._process.exitcode, 0
        kind = "hang" if code == -signal.SIGPROF else signal.Signals(-code).name if code < 0 else f"exit {code}"
        alone = (self.judge(case, (route,)) for route in routes if len(routes) > 1)
        return next((verdict for verdict in alone if verdict.is_fault), Verdict("crashed", routes[0], kind))

    def _start(self):
        self.close()
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._cpu_seconds), daemon=True)
        self._process.start()
        theirs.close()

    def close(self):
        if self._process:
            self._process.kill()
            self._process.join()
            self._pipe.close()


def _serve(pipe, cpu_seconds):
    from fuzz.trial import judge

    gc.set_threshold(50_000)
    warnings.simplefilter("ignore")
    while True:
        case, routes = pipe.recv()
        # It kills by default, and stands still while paused. Each call that is observed starts it again.
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds, cpu_seconds)
        pipe.send(judge(case, routes))
