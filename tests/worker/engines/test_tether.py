import subprocess
import sys

import psutil

from tests.support.processes import wait_until
from tests.worker.engines.conformance.children import has_ended
from tokenspool_worker.engines.tether import Tether

# The thread that tethers the child ends at once, as a loading thread does.
PARENT = """
import subprocess, sys, threading
from tokenspool_worker.engines.tether import Tether
child = subprocess.Popen(["sleep", "120"])
tethers = []
thread = threading.Thread(target=lambda: tethers.append(Tether(child.pid)))
thread.start()
thread.join()
print(child.pid, flush=True)
sys.stdin.read()
"""


def test_a_child_dies_with_its_killed_parent():
    with subprocess.Popen([sys.executable, "-c", PARENT], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        assert not has_ended(child)
        parent.kill()
    wait_until(lambda: has_ended(child))


def test_a_released_child_is_left_alone():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        tether = Tether(child.pid)
        tether.release()
        tether.release()
    assert child.returncode == 0
