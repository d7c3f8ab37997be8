"""Two tenants with generated data, and a history that comes from really running their workflows."""

from apps.portal.demo.install import install
from apps.portal.demo.logins import Login

__all__ = ["Login", "install"]
