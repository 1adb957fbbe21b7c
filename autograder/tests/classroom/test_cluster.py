"""Grading on a real dask.distributed cluster, on the loopback interface."""

import os
import subprocess
import sys

from classroom import kit
from classroom.kit import WRONG, first_answer, solved
from distributed import LocalCluster


def test_a_worker_is_lost_midway(tmp_path):
    data, temporary = tmp_path / "data", tmp_path / "tmp"
    temporary.mkdir()
    # The test lets this cell end only after it has killed the worker that first ran it.
    waits = (
        "import os, time\nopen('waiting', 'w')\nwhile os.path.exists('waiting'): time.sleep(0.1)"
    )
    notebooks = {
        "s1": solved(waits),
        "s2": solved(stored_outputs=WRONG.code),
        "s3": solved(stored_outputs=first_answer("os._exit(0)")),
        "s4": solved(),
    }
    source = kit.write_class(tmp_path / "class", notebooks)
    with LocalCluster(
        n_workers=0,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
    ) as cluster:
        address = cluster.scheduler_address
        workers = [start_worker(address, temporary)]
        grader = kit.start_grader(source, data, "--scheduler", address, "--timeout", 600)
        try:
            [first] = kit.wait_for(lambda: list(temporary.glob("*/*/waiting")))
            workers.append(start_worker(address, temporary))
            kit.wait_for(lambda: len(cluster.scheduler.workers) == 2)
            workers[0].kill()
            [again] = kit.wait_for(lambda: set(temporary.glob("*/*/waiting")) - {first})
            again.unlink()
            kit.finish(grader)
            assert kit.processes_in(temporary) == []
        finally:
            for process in (grader, *workers):
                process.kill()
                process.wait()
    totals = {student: row["score"] for student, row in kit.grades(data).items()}
    assert totals == {"s1": "30.0", "s2": "20.0", "s3": "20.0", "s4": "30.0"}


def start_worker(address, temporary):
    options = ["--nthreads=1", "--no-nanny", "--no-dashboard", "--host=127.0.0.1"]
    return subprocess.Popen(
        [sys.executable, "-m", "dask", "worker", address, *options],
        cwd=temporary,
        env=os.environ | {"TMPDIR": str(temporary)},
    )
