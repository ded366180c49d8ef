"""Graphs that replay the operations that were captured, and none of the Python around them."""

from lowroll.engine import graphs

from simulated_device.recording import recording_into


class GraphCapturer:
    """A stand-in for lowroll's class of this name."""

    def __init__(self, device):
        self.device = device

    def __call__(self, step):
        """Run a step once, and capture it. Return its replay, and the result that this fills."""
        step()
        with recording_into([]) as nodes:
            result = step()

        def replay():
            for node in nodes:
                node()

        return replay, result


def install():
    graphs.GraphCapturer = GraphCapturer
