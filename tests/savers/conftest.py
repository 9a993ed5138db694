import contextlib

import pytest
import torch

from memfit.savers import devices


class LateStream(torch.overrides.TorchFunctionMode):
    """Runs a copy only once something waits for it. Until then its target holds NaN, so a missing wait shows."""

    def __init__(self, _=None):
        super().__init__()
        self.queue = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function is torch.Tensor.copy_
        target, source = args
        self.queue.append((target.fill_(torch.nan if target.is_floating_point() else 0), source))
        LateStreams.copies += 1

    def record_event(self):
        return self, self.queue[-1]

    def wait_event(self, event):
        stream, copy = event
        while any(queued is copy for queued in stream.queue):
            stream.run_one()

    def wait_stream(self, _):
        """The computing stream is this thread, which has nothing queued."""

    def synchronize(self):
        while self.queue:
            self.run_one()

    @torch.no_grad()
    def run_one(self):
        target, source = self.queue.pop(0)
        target.copy_(source)


class LateStreams:
    Stream = current_stream = LateStream
    copies = 0

    @staticmethod
    @contextlib.contextmanager
    def stream(stream):
        with stream:
            yield


@pytest.fixture
def cpu_as_device(monkeypatch):
    """Makes offload copy the CPU's tensors as it would a GPU's, through streams that are as late as they may be."""
    monkeypatch.setattr(devices, "is_host", lambda _: False)
    monkeypatch.setattr(devices, "streams_of", lambda _: LateStreams)
    monkeypatch.setattr(LateStreams, "copies", 0)
    return LateStreams
