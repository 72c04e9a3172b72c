import os

import pytest
from requirements import skip_or_fail

# huggingface_hub raises OverflowError for the very large values that some environments set.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"


def pytest_configure(config):
    config.addinivalue_line("markers", "needs_cuda: the test needs PyTorch to have a GPU")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("needs_cuda"):
        import torch

        if not torch.cuda.is_available():
            skip_or_fail("cuda", "PyTorch has no GPU")
