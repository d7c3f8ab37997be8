"""Keeps Arrow from importing pandas, if that is installed. It costs a quarter of a second and 30 MB."""

import sys
from importlib.abc import MetaPathFinder
from importlib.metadata import entry_points

import pyarrow as pa

from apps.engine.catalogue import ENTRY_POINTS


class _NoPandas(MetaPathFinder):
    def find_spec(self, name: str, *details: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name=name)


def hide_pandas_from_arrow() -> None:
    """Arrow looks for pandas when it makes its first array, and after that only to make a data frame."""
    if entry_points(group=ENTRY_POINTS):  # Another package's connector may hand Arrow a pandas object.
        return
    sys.meta_path.insert(0, finder := _NoPandas())
    try:
        pa.array([])
    finally:
        sys.meta_path.remove(finder)
