from apps.permissions.admin import members, roles, users

__all__ = ["members", "roles", "users"]
