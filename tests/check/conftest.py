import contextlib
import json
import shlex
import sys
from pathlib import Path

import psutil
import pytest

from onceward.cli import app, run
from tests.support.servers import free_port

HERE = Path(__file__).parent
PYTHON = shlex.quote(sys.executable)
KILLS = ("kill-after", "kill-before")
CASES = ("repeat", "concurrent", "other-body", "other-credentials", "lost-reply", *KILLS)


def counting(database, table):
    """A count that fails at once when it meets a lock, as the sqlite3 command does."""
    query = f"connect('{database}', timeout=0).execute('SELECT count(*) FROM {table}')"
    return f'{PYTHON} -IS -c "from _sqlite3 import *; print(*{query}.fetchone())"'


class Checker:
    """Runs `onceward check` in this process, by default on shop.py."""

    def __init__(self, capsys):
        self.port, self._capsys = free_port(), capsys

    def shop(self, guard):
        return f"{PYTHON} -IS {shlex.quote(str(HERE / 'shop.py'))} {self.port} {guard}"

    def words(self, guard="atomic", *more, only=CASES, path="/pay", **options):
        options = {
            "start": self.shop(guard),
            "count": counting("shop.db", "charges"),
            "data": '{"cents": 5}',
            "header": "Authorization: Bearer of-alice",
            **options,
        }
        url = options.pop("url", f"http://127.0.0.1:{self.port}{path}")
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        return ["check", url, *flags, *(f"--skip={c}" for c in CASES if c not in only), *more]

    def __call__(self, *args, **options):
        """Return the exit code, and keep what was printed."""
        self._capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            run(app, self.words(*args, **options), "onceward")
        self.out, self.err = self._capsys.readouterr()
        return ending.value.code

    def verdicts(self, guard="atomic", *more, only=CASES, **options):
        """Return the exit code, and each verdict other than ok."""
        code = self(guard, "--json", *more, only=only, **options)
        assert self.out, self.err
        self.cases = {case["case"]: case for case in json.loads(self.out)["cases"]}
        print(self.err, self.out)  # for a test that fails
        found = {case: self.cases[case]["verdict"] for case in only}
        return code, {case: verdict for case, verdict in found.items() if verdict != "ok"}


def survivors():
    """Return the processes that wrote to the file `pids` and have not ended."""
    found = []
    for pid in map(int, Path("pids").read_text().split()):
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [pid] * (psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return found


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("pids").touch()
    yield Checker(capsys)
    assert survivors() == []
