"""What a workflow's flat metrics show."""

from apps.engine.definition.base import Spec


class MetricsSpec(Spec):
    all_steps: bool = False
    """Also show the steps that move no records."""
    split_iterations: bool = False
    """Show each iteration of a loop, rather than their sum."""
