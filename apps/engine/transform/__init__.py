"""Transforms a source's rows for loading: selected, renamed, cast, computed, filtered and stamped."""
