"""A real PostgreSQL server."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from pathlib import Path

import psycopg

from tests.harness.processes import Process, accepts, children_of, free_port, program, wait_for

# It refuses to run as root.
AS_USER = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"] if os.getuid() == 0 else []


def own_folder():
    """One that the server's user can reach, which pytest's is not."""
    folder = Path(tempfile.mkdtemp(prefix="oncegate-postgres-"))
    if AS_USER:
        shutil.chown(folder, "nobody")
    return folder


class Postgres(Process):
    def __init__(self, folder, *options):
        self.port = free_port()
        self.ports = [self.port]
        self.data = own_folder()
        self.url = f"postgresql://test@127.0.0.1:{self.port}/postgres"
        settings = ["listen_addresses=127.0.0.1", "unix_socket_directories=", "max_connections=300", *options]
        command = [*AS_USER, program("postgres"), "-D", self.data, "-p", self.port, *(f"--{s}" for s in settings)]
        super().__init__(command, folder / f"postgres-{self.port}.log", cwd=self.data)

    def start(self):
        if not (self.data / "PG_VERSION").exists():
            initdb = [*AS_USER, program("initdb"), "-D", self.data, "-U", "test", "-A", "trust", "-E", "UTF8", "-N"]
            subprocess.run([*initdb, "--no-locale"], cwd=self.data, check=True, capture_output=True)
        super().start()

        def ready():
            if self.popen.poll() is not None:  # the processes of a crashed server had not all gone yet
                self.launch()
            return self("SELECT 1")

        wait_for(ready, 60, ignoring=psycopg.OperationalError)
        return self

    def __call__(self, statement, *values, url=None):
        with psycopg.connect(url or self.url, autocommit=True) as db:
            cursor = db.execute(statement, values or None)
            return cursor.fetchall() if cursor.description else None

    def new_database(self, *statements):
        name = f"d{uuid.uuid4().hex}"
        self(f"CREATE DATABASE {name}")
        url = f"{self.url.rpartition('/')[0]}/{name}"
        for statement in statements:
            self(statement, url=url)
        return url

    def _signal_all(self, number):
        """Each of its processes has a group of its own."""
        os.kill(self.pid, signal.SIGSTOP)
        for pid in (*children_of(self.pid), self.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def freeze(self):
        self._signal_all(signal.SIGSTOP)

    def thaw(self):
        self._signal_all(signal.SIGCONT)

    def crash(self):
        self._signal_all(signal.SIGKILL)
        self.popen.wait()

    def kill(self):
        if self.popen and self.popen.poll() is None:
            self.thaw()
            self.signal(signal.SIGQUIT)  # unlike SIGKILL, this gives its shared memory back
            self.popen.wait()
        shutil.rmtree(self.data, ignore_errors=True)


class PostgresPair:
    """A primary and its standby, which is synchronous unless it is told otherwise. `url` names both."""

    def __init__(self, folder, *options, synchronous=True):
        options = [*options, *["synchronous_standby_names=*"] * synchronous, "wal_retrieve_retry_interval=200ms"]
        self.everyone = [Postgres(folder, *options, "wal_keep_size=1GB") for _ in range(2)]
        self.primary, self.standby = self.everyone
        self.url = f"postgresql://test@{','.join(f'127.0.0.1:{one.port}' for one in self.everyone)}/postgres"

    def __call__(self, statement, *values):
        return self.primary(statement, *values)

    def start(self):
        self.primary.start()
        self.rebuild_standby()
        return self

    def primaries(self):
        return [self.primary]

    def rebuild_standby(self):
        for entry in self.standby.data.iterdir():
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        backup = [*AS_USER, program("pg_basebackup"), "-d", self.primary.url, "-D", self.standby.data, "-R", "-N"]
        subprocess.run([*backup, "--checkpoint=fast"], cwd=self.standby.data, check=True, capture_output=True)
        self.standby.start()
        self.settle()

    def settle(self):
        wait_for(lambda: self("SELECT 1 FROM pg_stat_replication WHERE state = 'streaming'"), 60)

    def promote(self):
        """The primary must be down. The new one has no standby until `rebuild_standby`."""
        assert self.standby("SELECT pg_promote()") == [(True,)]
        self.primary, self.standby = self.standby, self.primary

    def cancel_waiters(self):
        return self("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'")

    def kill(self):
        for server in self.everyone:
            server.kill()


class PgBouncer(Process):
    """In transaction mode, with fewer server connections than clients."""

    def __init__(self, folder, server, pool_size=3, mode="transaction"):
        self.port, self.home = free_port(), own_folder()
        self.url = server.url.replace(str(server.port), str(self.port))
        (self.home / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={server.port} user=test\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
            f"listen_port = {self.port}\nunix_socket_dir =\nauth_type = any\npool_mode = {mode}\n"
            f"default_pool_size = {pool_size}\nserver_round_robin = 1\n"
        )
        super().__init__([*AS_USER, program("pgbouncer"), "pgbouncer.ini"], folder / "pgbouncer.log", cwd=self.home)

    def start(self):
        super().start()
        wait_for(lambda: accepts(self.port))
        return self

    def kill(self):
        super().kill()
        shutil.rmtree(self.home, ignore_errors=True)
