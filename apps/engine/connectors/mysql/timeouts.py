"""Lifts the server's and the user's timeouts, so that each side of a copy can wait for the other."""

from collections.abc import Container

# MySQL and MariaDB each have only some of these.
STATEMENT_LIMITS = ("max_execution_time", "max_statement_time")
LIFTED = {
    **dict.fromkeys(STATEMENT_LIMITS, "0"),
    **dict.fromkeys((f"idle_{kind}transaction_timeout" for kind in ("", "readonly_", "write_")), "0"),
    **dict.fromkeys(("wait_timeout", "net_read_timeout", "net_write_timeout"), "2000000"),
}


def render_show(*others: str) -> str:
    """Return a query for the name and value of each timeout that the server has, and of other settings."""
    return f"SHOW SESSION VARIABLES WHERE Variable_name IN {(*LIFTED, *others)}"


def render_lift(found: Container[str]) -> str:
    return "SET SESSION " + ", ".join(f"{name} = {LIFTED[name]}" for name in LIFTED if name in found)
