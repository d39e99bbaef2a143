"""These run under `make test-trainers`."""

import os

import pytest

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.trainers)
