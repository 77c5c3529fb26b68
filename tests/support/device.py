"""The device that the engine checks run on. `python -m tests.gpu_check` sets it."""

import os

DEVICE = os.environ.get("CHECK_DEVICE", "cpu")
