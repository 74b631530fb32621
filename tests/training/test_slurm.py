"""The job script in docs/distributed.md, against stand-ins for SLURM's commands and for torchrun."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

SCRIPT = re.search(r"(?s)```sh\n(#!/bin/bash.*?)```", (Path(__file__).parents[2] / "docs/distributed.md").read_text())[
    1
]
COMMANDS = {
    "srun": 'echo $$ > step; exec "$@"',
    "scancel": 'kill -s "${1#--signal=}" "$(cat step)"',
    "scontrol": 'if [ "$1" = show ]; then printf "node1\\nnode2\\n"; else echo "scontrol $*"; fi',
    "torchrun": """trap 'sleep 0.2; echo saved; exit 143' TERM
        echo "$GLOO_SOCKET_IFNAME $*"
        for _ in $(seq "$TICKS"); do sleep 0.05; done
        exit "$STATUS" """,
}


@pytest.fixture
def submit(tmp_path):
    for name, text in COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / name).chmod(0o755)

    def submit(ticks, status=0):
        slurm = {"SLURM_JOB_ID": "7", "SLURM_NNODES": "2", "SLURM_JOB_NODELIST": "node[1-2]"}
        own = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "TICKS": str(ticks), "STATUS": str(status)}
        return subprocess.Popen(
            ["bash", "-c", SCRIPT], cwd=tmp_path, env=slurm | own, stdout=subprocess.PIPE, text=True
        )

    return submit


def test_at_its_time_limit_the_job_saves_and_then_queues_itself(submit, run):
    job = submit(ticks=600)
    launched = job.stdout.readline()
    job.send_signal(signal.Signals["SIG" + re.search(r"#SBATCH.* --signal=B:(\w+)@", SCRIPT)[1]])
    assert job.communicate(timeout=60)[0] == "saved\nscontrol requeue 7\n"
    assert launched.startswith("eth0 ") and "--rdzv-endpoint=node1:" in launched
    assert "resume: auto" in run("train", *launched.partition("train.py")[2].split(), "--cfg")


@pytest.mark.parametrize("status", [0, 1])
def test_a_job_that_ends_or_fails_is_not_queued_again(submit, status):
    job = submit(ticks=0, status=status)
    assert "requeue" not in job.communicate(timeout=60)[0] and job.returncode == status
