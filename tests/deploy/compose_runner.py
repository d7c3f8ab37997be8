"""A fake container engine: it runs what docker/ says, as processes that share no folder."""

import os
import pwd
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psycopg
import yaml
from uv import find_uv_bin

from tests.support.processes import Process
from tests.support.programs import find_program, free_port

CHECKOUT = Path(__file__).resolve().parents[2]
DOCKERFILE = (CHECKOUT / "docker/Dockerfile").read_text()
COMPOSE = (CHECKOUT / "docker/compose.yaml").read_text()
IS_ROOT = os.geteuid() == 0


class Unset(Exception):
    pass


def make_env(folder):
    subprocess.run([shutil.copy(CHECKOUT / "docker/make-env", folder)], check=True, capture_output=True)
    return dict(line.split("=", 1) for line in (folder / ".env").read_text().splitlines())


def read_services(variables):
    def fill(found):
        name, operator, rest = found.groups()
        if not variables.get(name) and operator == "?":
            raise Unset(name)
        return variables.get(name) or rest

    return yaml.safe_load(re.sub(r"\$\{(\w+):([?-])([^}]*)\}", fill, COMPOSE))["services"]


def install(folder):
    """Install Towpath from the files that the Dockerfile copies, with its arguments to pip."""
    source, environment = folder / "source", folder / "environment"
    source.mkdir()
    let_in = re.findall(r"^!(.+)", (CHECKOUT / ".dockerignore").read_text(), re.MULTILINE)
    for names in re.findall(r"^COPY (?!--)(.+) \S+$", DOCKERFILE, re.MULTILINE):
        for name in names.split():
            assert name in let_in
            (shutil.copytree if (CHECKOUT / name).is_dir() else shutil.copy)(CHECKOUT / name, source / name)
    # The tests' own Python may lie in root's home, where the services' user cannot run it.
    python = find_program("python3", also_in=["/usr/bin"]) if IS_ROOT else sys.executable
    arguments = shlex.split(re.search(r"pip install --no-cache-dir (.+)", DOCKERFILE)[1])
    for command in (
        ["venv", "--python", python, environment],
        ["pip", "install", "--python", environment, *arguments],
    ):
        result = subprocess.run([find_uv_bin(), *command], cwd=source, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
    shutil.rmtree(source)
    # pip would have compiled every module. It is quicker to let the services compile those that they use.
    for inner, _, _ in os.walk(environment):
        hand_over(inner)
    return environment / "bin"


def hand_over(path):
    if IS_ROOT:
        shutil.chown(path, "nobody")


def as_ordinary_user(command):
    if not IS_ROOT:
        return command
    user = pwd.getpwnam("nobody")
    return [
        find_program("setpriv"),
        f"--reuid={user.pw_uid}",
        f"--regid={user.pw_gid}",
        "--clear-groups",
        *command,
    ]


class Project:
    def __init__(self, folder, postgres, **settings):
        self.folder, self.postgres, self.started = folder, postgres, {}
        folder.chmod(0o755)
        self.programs = install(folder)
        self.variables = make_env(folder) | settings
        self.services = read_services(self.variables)
        self.ports = {"5432": postgres.port, "6379": free_port(), "8000": free_port()}
        self.url = f"http://127.0.0.1:{self.ports['8000']}"
        # What PostgreSQL's image does with its variables, except that this user is no superuser.
        given = self.services["db"]["environment"]
        self.user = given["POSTGRES_USER"]
        self.administer(f"CREATE USER {self.user} PASSWORD '{given['POSTGRES_PASSWORD']}'")
        self.administer(f"CREATE DATABASE {self.user} OWNER {self.user}")

    def close(self):
        for process in self.started.values():
            process.close()
        self.administer(f"DROP DATABASE {self.user} WITH (FORCE)")
        self.administer(f"DROP USER {self.user}")

    def administer(self, sql):
        with psycopg.connect(self.postgres.url("postgres"), autocommit=True) as connection:
            connection.execute(sql)

    def start(self, service):
        loopback = ["--bind", "127.0.0.1"] if service == "redis" else []
        command = self._prepare([*self.services[service]["command"], *loopback])
        self.started[service] = Process(command, **self._enter(service))
        return self.started[service]

    def stop(self, service):
        """Signal only the first process, as a container engine does."""
        self.started[service].popen.send_signal(signal.SIGTERM)
        return self.started[service].popen.wait(timeout=int(self.services[service]["stop_grace_period"][:-1]))

    def run(self, service, *command, input=b"", **env):
        place = self._enter(service)
        place["env"] |= env
        command = self._prepare(command or self.services[service]["command"])
        return subprocess.run(command, input=input, capture_output=True, **place)

    def is_healthy(self, service):
        kind, *command = self.services[service]["healthcheck"]["test"]
        assert kind == "CMD"
        return self.run(service, *command).returncode == 0

    def _enter(self, service):
        root = self.folder / service
        for folder in (root, root / "home", root / "tmp", root / "work"):
            folder.mkdir(exist_ok=True)
            hand_over(folder)
        given = self.variables if "env_file" in self.services[service] else {}
        env = {
            name: self._localise(value)
            for name, value in (given | self.services[service]["environment"]).items()
        }
        own = {"HOME": root / "home", "TOWPATH_HOME": root / "home", "TMPDIR": root / "tmp"}
        return {"env": env | own | {"PATH": f"{self.programs}:{os.environ['PATH']}"}, "cwd": root / "work"}

    def _prepare(self, command):
        return as_ordinary_user([self._localise(word) for word in command])

    def _localise(self, text):
        """Every service is on loopback here, on a free port."""
        text = re.sub(r"@(?:db|redis):(\d+)", lambda found: f"@127.0.0.1:{self.ports[found[1]]}", text)
        return str((self.ports | {"0.0.0.0": "127.0.0.1"}).get(text, text))
