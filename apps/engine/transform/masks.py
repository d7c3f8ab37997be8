"""Replaces a column's values with keyed hashes."""

import re
from hashlib import blake2b

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Kind

HASH_LENGTH = 32  # hexadecimal digits
HASH = re.compile(f"[0-9a-f]{{{HASH_LENGTH}}}")


def hash_values(values: pa.StringArray, kind: Kind, key: bytes) -> pa.StringArray:
    """Return the keyed BLAKE2b hash of each value's canonical text. NULL stays NULL.

    Targets store these hashes, so the result for a value and a key must never change.
    """
    if kind in (Kind.DECIMAL, Kind.FLOAT):
        # 7, 7.0 and 7.00 are one value, and must join whatever their columns' types.
        values = pc.replace_substring_regex(values, r"^(-?\d+)(?:\.0*|(\.\d*[1-9])0*)$", r"\1\2")
    encoded = values.cast(pa.binary()).dictionary_encode()
    # Copying a hasher that has taken in the key is faster than keying a new one for each value.
    start, hashes = blake2b(key=key, digest_size=HASH_LENGTH // 2).copy, []
    for value in encoded.dictionary.to_pylist():
        hasher = start()
        hasher.update(value)
        hashes.append(hasher.hexdigest())
    return pa.array(hashes, pa.string()).take(encoded.indices)
