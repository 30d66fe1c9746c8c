"""`scripts/test --gpu`: the tests that were written for a CPU take a GPU's route.

Jobs train on the GPU. Loaders in the test's own process expand their batches there, and hand them
back on the CPU.
"""

import os

import pytest

DEVICE = os.environ.get("FEEDS_TEST_DEVICE")  # "cpu" tries the route without a GPU
IS_ON_GPU = DEVICE == "cuda"


@pytest.fixture(scope="session", autouse=bool(DEVICE))
def expanding_on_the_device():
    import torch

    from feeds.loader import devices
    from feeds.loader import loader as loaders

    class RoundTrip(devices.Cuda if IS_ON_GPU else devices.Accelerator):
        def tensor(self, column):
            return super().tensor(column).cpu()

        def hand_over(self, tensors, events):
            pass

    def target_for(device, reused_bytes):
        if device.type == "cpu":
            return RoundTrip(torch.device(DEVICE), reused_bytes)
        return devices.target_for(device, reused_bytes)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loaders, "target_for", target_for)
        yield
