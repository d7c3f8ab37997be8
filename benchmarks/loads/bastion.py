"""Times loads through a bastion, beside the same loads through an `ssh -L` that is already open."""

import argparse
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit

import psycopg

from benchmarks.harness import TENANT, Bench, open_bench, print_table, rate, stop_on_signals
from benchmarks.loads.data import Rows
from benchmarks.loads.databases import PostgreSQL
from tests.support.bastion import Bastion, list_relays
from tests.support.programs import find_program, free_port, is_listening
from tests.support.servers import ServerProcess
from tests.support.sftp import SftpServer
from tests.support.waiting import wait_for

MAX_RATIO = 1.5
WAYS = ("ssh", "via")
# Few, large values leave Towpath least to do for each byte, so the tunnel counts for most.
WIDE = """
    CREATE TABLE wide (id bigint, body text); ALTER TABLE wide ALTER body SET STORAGE EXTERNAL;
    INSERT INTO wide SELECT i, repeat(md5(random()::text), 128) FROM generate_series(1, {rows}) i;
    CREATE TABLE wide_copy (LIKE wide INCLUDING STORAGE)
"""
CHECKSUM = "SELECT count(*), sum(hashtextextended(t::text, 0)) FROM {} t"


@dataclass(frozen=True)
class Load:
    title: str
    source: str  # a connection, where `far` is the one behind the bastion
    target: str
    original: str = "source"
    copy: str = "plain"

    def name(self, way: str) -> str:
        return f"{self.source}-{self.target}-{self.original}-{way}"

    def make_steps(self, way: str) -> list[dict[str, Any]]:
        read = {"path": "source.csv"} if self.source == "files" else {"table": self.original}
        source = {"connection": self.source.replace("far", way), **read}
        target = {"connection": self.target.replace("far", way), "table": self.copy, "mode": "append"}
        return [{"id": "load", "copy": {"from": source, "to": target}}]


LOADS = (
    Load("from PostgreSQL behind it", "far", "pg"),
    Load("the same, with values of 4 kB", "far", "pg", "wide", "wide_copy"),
    Load("CSV to PostgreSQL behind it", "files", "far"),
    Load("source and target behind it", "far", "far2"),
)


@contextmanager
def open_both_ways(bench: Bench) -> Iterator[None]:
    """Add the connections `ssh` and `via`, and a second of each, which all lead to the same database."""
    with ExitStack() as stack:
        keys = SftpServer(stack.enter_context(TemporaryDirectory(prefix="towpath-bastion-")))
        bastion = stack.enter_context(Bastion(keys).running())
        url, near_port = bench.postgres_url, free_port()
        (known := bench.files / "known_hosts").write_text(
            f"[127.0.0.1]:{bastion.port} {keys.read('host.pub')}"
        )
        ssh = [find_program("ssh"), "-N", "-F", "none", "-i", f"{keys.home}/plain", bastion.url]
        ssh += [f"-oUserKnownHostsFile={known}", "-oBatchMode=yes", "-oIdentitiesOnly=yes"]
        ssh += ["-L", f"127.0.0.1:{near_port}:127.0.0.1:{urlsplit(url).port}"]
        stack.enter_context(ServerProcess(ssh, lambda: is_listening(near_port), signal.SIGTERM))
        near_url = url.replace(f":{urlsplit(url).port}/", f":{near_port}/")
        for second in ("", "2"):
            bench.towpath.run("connection", "add", f"ssh{second}", near_url, *TENANT)
            bench.towpath.run("connection", "add", f"via{second}", url, *TENANT, *bastion.arguments)
        yield


def time_load(bench: Bench, load: Load, way: str) -> float:
    bench.psql(f"TRUNCATE {load.copy}", "CHECKPOINT")
    # So each run through the bastion pays for starting its tunnel and signing in.
    wait_for(lambda: not list_relays(bench.server.popen.pid), what="the last run's tunnels to close")
    seconds = bench.run(load.name(way)).seconds
    with psycopg.connect(bench.postgres_url) as session:
        if len({session.execute(CHECKSUM.format(one)).fetchone() for one in (load.original, load.copy)}) > 1:
            raise SystemExit(f"{load.title}: after {way}, the target differs from the source.")
    print(f"{load.title}, {way}: {seconds:.2f} s", file=sys.stderr)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=5)
    options, results = parser.parse_args(), []
    with open_bench() as bench, open_both_ways(bench):
        rows, database = Rows(bench.files, options.rows), PostgreSQL(bench.files, bench.postgres_url)
        rows.export(bench.files / "source.csv")
        database.create("source", rows, "FROM source")
        database.create("plain", rows)
        bench.psql(WIDE.format(rows=options.rows // 10))
        bench.apply({load.name(way): load.make_steps(way) for load in LOADS for way in WAYS})
        time_load(bench, LOADS[0], "ssh")  # The worker's first run loads modules.
        for load in LOADS:
            turns = [[time_load(bench, load, way) for way in WAYS] for _ in range(options.repeats)]
            theirs, ours = map(median, zip(*turns, strict=True))
            results.append([load.title, *rate(theirs, ours, MAX_RATIO)])
    print_table(["load", "`ssh -L`, s", "`--via`, s", "ratio", "at most", "met"], results)


if __name__ == "__main__":
    stop_on_signals()
    main()
