"""Wildcard matching, shared by all file stores."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

# Files that other programs keep beside the data: work in progress, logs, markers, copies and thumbnails.
# Other names that start with _ belong to users, and skipping those would lose rows.
NOT_DATA = re.compile(
    r"""
    \..* | ~\$.*
    # Spark, Hadoop, Hive, Impala, Delta Lake and Databricks
    | (?!.*\.(csv|tsv|txt|jsonl?|parquet|xlsx|gz)$)
      _+(temporary|temp|tmp|staging|scratch|magic|distcp)([\W_\d].*)?
    | _(success|failure|metadata|common_metadata|(started|committed)_(vacuum)?\d+)
    | _(spark_metadata|delta_log|change_data|symlink_format_manifest|checkpoints?|impala_insert_staging)
    | _\$azuretmpfolder\$.*
    # Operating systems and network disks
    | __macosx | thumbs\.db | desktop\.ini | \$recycle\.bin | system\ volume\ information | lost\+found
    | [#@]recycle | [#~]snapshot | @eadir
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
# Suffixes of files that are still being written, and Hadoop's folder placeholder on S3.
ENDINGS = (".part", ".filepart", ".partial", ".crdownload", ".tmp", ".inprogress", "._copying_", "_$folder$")


def is_ignored(path: str, parts: Sequence[str]) -> bool:
    """Whether a file, or a folder above it, is not data and is not explicitly named by the wildcard."""
    return any(_is_hidden(name, parts) for name in path.split("/"))


def _is_hidden(name: str, parts: Sequence[str]) -> bool:
    # _tmp=1 is a partition folder.
    by_start = NOT_DATA.fullmatch(name) and not (name.startswith("_") and "=" in name)
    if not by_start and not name.lower().endswith(ENDINGS):
        return False
    return not any(
        fnmatchcase(name, part) and (part[0] == name[0] if by_start else part.lower().endswith(ENDINGS))
        for part in parts
    )


def matches(names: Sequence[str], parts: Sequence[str]) -> bool:
    """Whether a path matches a wildcard, in which ** stands for any number of folders."""
    reached = {0}
    for part in parts:
        if part == "**":
            reached = set(range(min(reached, default=len(names) + 1), len(names) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(names) and fnmatchcase(names[at], part)}
    return len(names) in reached
