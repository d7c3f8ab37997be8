"""Passwords come through standard input, because other users of a machine can read a command's arguments."""

import getpass
import sys

import click

password_option = click.option(
    "--password-stdin", is_flag=True, help="Read the password from standard input."
)


def read_password() -> str:
    password = getpass.getpass() if sys.stdin.isatty() else sys.stdin.readline().rstrip("\r\n")
    if not password:
        raise click.ClickException("--password-stdin was given, but standard input holds no password.")
    return password
