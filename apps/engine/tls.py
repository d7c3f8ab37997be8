"""How a server's certificate is verified, for every connector."""

import ssl
from functools import lru_cache

from apps.engine.errors import StepError


def make_tls_context(authority: str | None) -> ssl.SSLContext:
    """Verify the server's chain and name against a CA certificate (PEM), or the system's authorities."""
    try:
        context = ssl.create_default_context(cadata=authority or None)
    except (ssl.SSLError, TypeError):
        message = "The connection's CA certificate cannot be read. Give it in PEM form."
        raise StepError("bad_certificate", message) from None
    # Python 3.13 also demands extensions that private authorities often leave out, MySQL's own among them.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


# Loading the system's CA certificates takes longer than most requests. Do not change a shared context.
get_shared_tls_context = lru_cache(maxsize=32)(make_tls_context)
