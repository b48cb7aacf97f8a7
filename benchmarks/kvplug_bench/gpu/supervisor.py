"""Running a benchmark in child processes, so that it outlives a fault on the GPU, a crash or a hang."""

import multiprocessing
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

from kvplug.errors import KvplugError
from kvplug.testing.report import Report, Save

PATIENCE_SECONDS = 300  # for one case, with the compiling of its kernels and its peers'

Run = Callable[[Save, Report | None], Report]  # it saves a report before each case, and goes on from an earlier one


def supervised(run: Run, save: Save) -> Report:
    """Run until a report is finished, each child going on where the last one stopped. The caller must not use CUDA."""
    report = None
    while report is None or not report.data["finished"]:
        report = _run_child(run, save, report)
    return report


def _run_child(run: Run, save: Save, earlier: Report | None) -> Report:
    """Return the last report that a child sent."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_send_reports, args=(run, earlier, sender))
    child.start()
    sender.close()
    latest = None
    try:
        with receiver, suppress(EOFError):
            while receiver.poll(PATIENCE_SECONDS):
                latest = receiver.recv()
                if isinstance(latest, KvplugError):
                    raise latest
                save(latest)
    finally:
        child.kill()
        child.join()
    if not isinstance(latest, Report):
        raise KvplugError(f"The benchmark's process ended with status {child.exitcode} before it began a case.")
    return latest


def _send_reports(run: Run, earlier: Report | None, sender: Connection) -> None:
    try:
        sender.send(run(sender.send, earlier))
    except KvplugError as error:
        sender.send(KvplugError(str(error)))
