"""A few of the faults of scripts/chaos."""

import subprocess
import sys
from pathlib import Path

import pytest

LIBRARY = Path(__file__).parents[2] / "scripts/lib"


@pytest.mark.timeout(600)
@pytest.mark.skipif(sys.platform != "linux", reason="it sets the limits of other processes, which needs Linux")
@pytest.mark.slow
@pytest.mark.long
def test_a_job_survives_a_few_faults():
    kinds = ["sigstop-rank", "kill-in-write", "sigkill-worker"]
    command = [sys.executable, "-m", "chaos", "--own-ranks", "--faults", "3", "--kinds", *kinds]
    chaos = subprocess.run(command, cwd=LIBRARY, capture_output=True, text=True)
    assert chaos.returncode == 0, chaos.stdout + chaos.stderr
    assert "Survived 3 of 3 faults" in chaos.stdout
