import io
from dataclasses import dataclass, field

import pytest

from apps.engine.columns import Column, Kind
from apps.engine.definition.files import FileOptions
from apps.engine.errors import StepError
from apps.engine.formats.read import SourceFile, open_files
from apps.engine.monitor import Monitor
from apps.engine.values.casts import cast


@dataclass
class Loaded:
    names: list = field(default_factory=list)
    kinds: list = field(default_factory=list)
    rows: list = field(default_factory=list)
    lines: list = field(default_factory=list)
    rejects: list = field(default_factory=list)  # (line, code)
    skipped: int = 0
    settled: dict = field(default_factory=dict)
    monitor: Monitor = field(default_factory=Monitor)


def source_file(path, content):
    data = content if isinstance(content, bytes) else content.encode()
    return SourceFile(path, len(data), lambda: io.BytesIO(data))


def load(content, into=None, **options):
    """Read a file, or several by name, into columns that are all of one kind or else into a new table."""
    contents = content if isinstance(content, dict) else {"data.csv": content}
    files = [source_file(*item) for item in contents.items()]
    loaded = Loaded()
    with open_files(files, FileOptions(**options), loaded.monitor, connection="inbox") as reader:
        loaded.names = list(reader.names)
        target = Column("", Kind(into)) if into else None
        columns = reader.select(dict.fromkeys(reader.names, target))
        loaded.kinds = [column.kind for column in columns]
        for batch in reader.batches():
            casts = [cast(batch.data[column.name], column, target or column) for column in columns]
            lines = batch.lines.to_pylist()
            loaded.rows += map(list, zip(*(made.values.to_pylist() for made in casts), strict=True))
            loaded.lines += lines
            loaded.skipped += batch.skipped
            loaded.rejects += [(reject.line, reject.code) for reject in batch.rejects]
            loaded.rejects += [(lines[row], why.code) for made in casts for row, why in made.problems.items()]
        loaded.settled = reader.settled_options
    return loaded


def refusal(content, into=None, **options):
    with pytest.raises(StepError) as raised:
        load(content, into, **options)
    return raised.value.message
