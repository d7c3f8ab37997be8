"""The settings and key with which a step's program reports its own jobs through OpenLineage."""

from django.conf import settings
from django.core import signing

from apps.nodes.models import Node

PREFIX = "tps_"
SALT = "a step's reports"


def make_reporting_environment(node: Node) -> dict[str, str]:
    if not settings.TOWPATH_URL:
        return {}
    namespace = node.run.tenant.slug
    return {
        "OPENLINEAGE_URL": settings.TOWPATH_URL,
        "OPENLINEAGE_API_KEY": PREFIX + signing.Signer(salt=SALT).sign(f"{node.pk}.{node.claim}"),
        "OPENLINEAGE_NAMESPACE": namespace,
        "OPENLINEAGE_PARENT_ID": f"{namespace}/{node.run.workflow_name}.{node.step}/{node.claim}",
    }


def find_reporting_node(key: str) -> Node | None:
    """Return the node that a key was made for, if that attempt is still running."""
    if not key.startswith(PREFIX):
        return None
    try:
        pk, _, claim = signing.Signer(salt=SALT).unsign(key.removeprefix(PREFIX)).partition(".")
    except signing.BadSignature:
        return None
    return Node.objects.filter(pk=int(pk), claim=claim, lease_until__isnull=False, lost_at=None).first()
