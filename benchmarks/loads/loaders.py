"""How each other tool does a load, or the reading half of one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks.harness import Measurement, render_psql, time_pipe
from benchmarks.loads.cases import Load
from benchmarks.loads.data import COLUMNS
from benchmarks.loads.trial import Trial
from benchmarks.peers.commands import install_sling, load_with_sling
from benchmarks.peers.dlt_peer import install_dlt, load_with_dlt, read_bare

UPSERT = "INSERT INTO keyed SELECT * FROM stage ON CONFLICT (id) DO UPDATE SET " + ", ".join(
    f"{name} = excluded.{name}" for name in COLUMNS if name != "id"
)


@dataclass(frozen=True)
class Loader:
    run: Callable[[Trial, Load], Measurement]
    writes: bool = True
    install: Callable[[], object] | None = None


def _copy_file(trial: Trial, load: Load) -> Measurement:
    return Measurement(trial.bench.psql(rf"\copy {load.table} FROM '{trial.locate(load)[0]}' CSV HEADER"))


def _copy_binary(trial: Trial, load: Load) -> Measurement:
    url, table = trial.locate(load)
    writing = trial.bench.psql_command(f"COPY {load.table} FROM STDIN BINARY")
    return Measurement(time_pipe(render_psql(url, f"COPY {table} TO STDOUT BINARY"), writing))


def _merge_in_sql(trial: Trial, load: Load) -> Measurement:
    staging = rf"\copy stage FROM '{trial.locate(load)[0]}' CSV HEADER"
    return Measurement(trial.bench.psql("CREATE TEMP TABLE stage (LIKE keyed)", staging, UPSERT))


def _import_into_sqlite(trial: Trial, load: Load) -> Measurement:
    shell = ["sqlite3", str(trial.bench.sqlite_path)]
    seconds = time_pipe([*shell, f".import --csv --skip 1 '{trial.locate(load)[0]}' {load.table}"])
    # The shell imports NULL as empty text. Putting that right is not counted.
    nulls = ", ".join(f"{name} = nullif({name}, '')" for name in COLUMNS)
    time_pipe([*shell, f"UPDATE {load.table} SET {nulls}"])
    return Measurement(seconds)


def _dump_and_restore(trial: Trial, load: Load) -> Measurement:
    url, table = trial.locate(load)
    seconds = time_pipe(["pg_dump", f"--table={table}", url], trial.bench.psql_command())
    trial.bench.psql(f"ALTER TABLE {table} RENAME TO {load.table}")
    return Measurement(seconds)


def _load_with_dlt(trial: Trial, load: Load) -> Measurement:
    return load_with_dlt(*trial.locate(load), trial.open(load.system).url, load.table, load.mode)


def _load_with_sling(trial: Trial, load: Load) -> Measurement:
    mode = ["incremental", "--primary-key", "id"] if load.mode == "merge" else ["truncate"]
    if load.source == "mysql":  # Sling cannot put MySQL's 0 and 1 into an existing boolean column.
        mode = ["full-refresh"]
    target = trial.bench.postgres_url, f"public.{load.table}"
    source, table = trial.locate(load)
    schema = {"shop": "public", "sqlite": "main"}.get(load.source, source.rpartition("/")[2])
    return Measurement(load_with_sling(source, f"{schema}.{table}", *target, "--mode", *mode))


def _read(library: str, trial: Trial, load: Load) -> Measurement:
    result = read_bare(library, *trial.locate(load))
    if result.rows["received"] != trial.find_rows(load).count:
        raise SystemExit(f"{library} read {result.rows['received']:,} rows.")
    return result


LOADERS = {
    r"psql's \copy": Loader(_copy_file),
    "a binary COPY pipe": Loader(_copy_binary),
    "plain SQL": Loader(_merge_in_sql),
    "the sqlite3 shell": Loader(_import_into_sqlite),
    "pg_dump | psql": Loader(_dump_and_restore),
    "dlt": Loader(_load_with_dlt, install=install_dlt),
    "Sling": Loader(_load_with_sling, install=install_sling),
    "python-calamine's bare read": Loader(partial(_read, "python_calamine"), writes=False),
    "the sqlite3 module's bare fetch": Loader(partial(_read, "sqlite3"), writes=False),
    "connectorx's bare fetch": Loader(partial(_read, "connectorx"), writes=False, install=install_dlt),
}
