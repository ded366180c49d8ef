"""The work that a thread puts on the device while it captures a graph."""

import threading
from contextlib import contextmanager

_thread = threading.local()


def is_capturing():
    return getattr(_thread, "nodes", None) is not None


@contextmanager
def recording_into(nodes):
    """Append this thread's work to a list, as functions that do it again. None records nothing."""
    outer = getattr(_thread, "nodes", None)
    _thread.nodes = nodes
    try:
        yield nodes
    finally:
        _thread.nodes = outer


def record(compute, outputs):
    """Add a node to the graph. At a replay, `compute` lists the new values of `outputs`."""

    def replay():
        for output, values in zip(outputs, compute(), strict=True):
            if not output.is_set_to(values):
                output.copy_(values)

    _thread.nodes.append(replay)
