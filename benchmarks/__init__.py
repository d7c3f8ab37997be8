"""Measurements of the real product, as ratios to other tools in the same run. See docs/performance.md."""
