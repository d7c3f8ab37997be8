"""A private CA and a server's certificate, with as few extensions as those that MySQL makes."""

import subprocess
from pathlib import Path

from tests.support.programs import find_program

NEW_KEY = "req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
AUTHORITY = "-keyout ca-key.pem -out ca.pem -subj /CN=towpath-test-ca -addext basicConstraints=CA:TRUE"
SERVER = "-keyout key.pem -out cert.pem -subj /CN=towpath-test -CA ca.pem -CAkey ca-key.pem"


def make_certificates(folder, name="IP:127.0.0.1"):
    """Write cert.pem and key.pem for that name, and return the CA's certificate."""
    for options in (AUTHORITY, f"{SERVER} -addext subjectAltName={name}"):
        command = [find_program("openssl"), *f"{NEW_KEY} {options}".split()]
        subprocess.run(command, check=True, capture_output=True, cwd=folder)
    return Path(folder, "ca.pem").read_text()
