"""Follows the binary log of MySQL and MariaDB."""
