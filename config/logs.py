import logging


def explain_unknown_host(record: logging.LogRecord) -> bool:
    """Replace Django's traceback, and its advice to edit a setting, with the variable to set."""
    request = getattr(record, "request", None)
    record.msg = "Refused a request for the host %r. If that is this site, add it to TOWPATH_ALLOWED_HOSTS."
    record.args = (request.META.get("HTTP_HOST", "") if request else "",)
    record.exc_info = None
    return True
