"""What a step needs of the process that runs it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from apps.engine.connection_pool import ConnectionPool
from apps.engine.endpoints import Endpoint
from apps.engine.programs.catalog import Programs
from apps.engine.worker.endings import Ending


@dataclass(frozen=True, kw_only=True)
class Host:
    """A worker, the `towpath run` command or a remote agent."""

    programs: Programs = field(default_factory=Programs)  # all that are installed on this machine
    # A replicate step leaves its connections here. The host must close it when it finds no work.
    pool: ConnectionPool | None = None
    # Is given each endpoint before it is used, and may add secrets that the portal does not know.
    adapt: Callable[[Endpoint], Endpoint] = lambda endpoint: endpoint
    is_shutting_down: Callable[[], bool] = lambda: False  # if so, the step is stopped and handed back
    # Reports, from another thread, a step that hangs in a call that cannot be cancelled. It may exit.
    abandon: Callable[[Ending], None] = lambda ending: None
    # Is called last by each thread that has called the portal beside the step.
    close_thread: Callable[[], None] = lambda: None
