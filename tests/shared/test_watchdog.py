import signal
import subprocess
import sys

import psutil

from tests.support.processes import wait_until
from tokenspool_shared.watchdog import Watchdog, is_running

# The thread that starts the watchdog ends at once, as a loading thread does.
PARENT = """
import subprocess, sys, threading
from tokenspool_shared.watchdog import Watchdog
child = subprocess.Popen(["sleep", "120"])
watchdogs = []
thread = threading.Thread(target=lambda: watchdogs.append(Watchdog([[child.pid]])))
thread.start()
thread.join()
print(child.pid, flush=True)
sys.stdin.read()
"""

PARENT_OF_OTHERS = """
import json, os, signal, sys
from tokenspool_shared.watchdog import Watchdog
watchdog = Watchdog(json.loads(sys.argv[1]), patience_s=float(sys.argv[2]))
os.kill(os.getpid(), signal.SIGKILL)
"""


def die_watching(stages, patience_s):
    subprocess.run([sys.executable, "-c", PARENT_OF_OTHERS, str(stages), str(patience_s)], check=False)


def test_a_child_dies_with_its_killed_parent():
    with subprocess.Popen([sys.executable, "-c", PARENT], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        assert is_running(child.pid)
        parent.kill()
    wait_until(lambda: not is_running(child.pid))


def test_a_closed_watchdog_leaves_the_child_alone():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        watchdog = Watchdog([[child.pid]])
        watchdog.close()
        watchdog.close()
    assert child.returncode == 0


def test_without_patience_a_child_gets_only_sigkill():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        die_watching([[child.pid]], 0)
        assert child.wait(10) == -signal.SIGKILL


def test_a_stage_is_asked_and_then_killed_before_the_next_is_asked():
    deaf = ["sh", "-c", "trap '' TERM; sleep 120 & echo $!; wait"]
    with (
        subprocess.Popen(deaf, stdout=subprocess.PIPE, start_new_session=True) as first,
        subprocess.Popen(["sleep", "120"], start_new_session=True) as last,
    ):
        grandchild = int(first.stdout.readline())
        die_watching([[-first.pid], [-last.pid]], 0.3)
        assert last.wait(10) == -signal.SIGTERM
        assert first.wait(10) == -signal.SIGKILL
    wait_until(lambda: not is_running(grandchild))
