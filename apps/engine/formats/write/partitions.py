"""Excludes partition columns, which come from folder names, that an existing target does not have."""

from apps.engine.columns import find_name
from apps.engine.connectors.database import Database
from apps.engine.connectors.reader import Reader
from apps.engine.connectors.store import FileStore
from apps.engine.definition.copy import CopySpec
from apps.engine.formats.read.partitions import read_partition
from apps.engine.formats.write.target import list_file_columns


def exclude_unplaced(reader: Reader, target: Database | FileStore, spec: CopySpec) -> CopySpec:
    """Return the copy without the partition columns that the target lacks and the step does not name.

    A folder that `path` names literally has the same value for every row, so dropping it loses nothing.
    """
    named = [*spec.columns, *spec.rename, *spec.cast, *spec.exclude, *(spec.target.key or ())]
    names = [name for name in getattr(reader, "folder_names", ()) if not find_name(name, named)]
    if not names or spec.columns or spec.target.new_columns == "add":
        return spec
    if (existing := _list_columns(target, spec)) is None:
        return spec
    in_path = read_partition(spec.source.path or "")
    left_out = []
    for name in names:
        if find_name(name, existing):
            continue
        why = f"Not loaded, since {spec.target.table or spec.target.path} has no such column: {name}"
        if name in in_path and not set(in_path[name] or "") & set("*?["):
            target.monitor.log(f"{why}, which a folder in `path` names.")
            left_out.append(name)
        elif isinstance(target, FileStore) and spec.target.mode == "append":
            target.monitor.warn(
                f"{why}, which folder names hold. Write to a new file, or name it in `exclude`."
            )
            left_out.append(name)
    return spec.model_copy(update={"exclude": (*spec.exclude, *left_out)})


def _list_columns(target: Database | FileStore, spec: CopySpec) -> list[str] | None:
    if isinstance(target, FileStore):
        return list_file_columns(target, spec.target)
    table = target.inspect(target.locate(spec.target.table or ""))
    return [column.name for column in table.columns] if table else None
