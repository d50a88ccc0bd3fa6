"""The Flink example, in the environment that scripts/install-flink makes."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

import pytest
import sqlalchemy as sa

from tests.support import stores

ROOT = Path(__file__).parents[2]
FLINK = ROOT / ".venv-flink"
EVENTS = list(range(300))
# The checkpoint follows event 99, and the failure event 149. A fresh start would repeat 0 too.
WITH_REPLAY = sorted([*EVENTS, *range(100, 150)])

pytestmark = [pytest.mark.thorough, pytest.mark.timeout(400)]


@pytest.fixture
def example(tmp_path):
    if not (FLINK / "ready").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no Flink: sh scripts/install-flink")

    def run(*arguments):
        command = [FLINK / "bin/python", ROOT / "examples/flink_sink.py", *arguments]
        litter = {"FLINK_LOG_DIR": str(tmp_path), "JVM_ARGS": f"-Djava.io.tmpdir={tmp_path}"}
        env = os.environ | litter
        # Into a file, because the JVM outlives the example and would hold a pipe open.
        with open(tmp_path / "output", "w") as log:
            job = subprocess.Popen(command, stdout=log, stderr=log, env=env, start_new_session=True)
        try:
            return job.wait(300), (tmp_path / "output").read_text()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
            job.wait()

    return run


@pytest.mark.parametrize(
    ("options", "status", "payouts"),
    [([], 0, EVENTS), (["--unguarded"], 1, WITH_REPLAY)],
    ids=["atomic", "unguarded"],
)
def test_a_replay_from_a_checkpoint_pays_twice_only_without_the_guard(
    example, new_store, stack, options, status, payouts
):
    url = stores.with_driver(new_store("postgresql"))
    code, output = example(url, *options)
    assert "Flink restored checkpoint 1 and replayed 100 to 149." in output, output
    assert code == status, output
    db = stack.enter_context(sa.create_engine(url, poolclass=sa.NullPool).connect())
    assert sorted(db.scalars(sa.text("SELECT event FROM flink_deliveries"))) == WITH_REPLAY
    assert sorted(db.scalars(sa.text("SELECT event FROM flink_payouts"))) == payouts
