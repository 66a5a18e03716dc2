"""Certificates for tests, in the working folder."""

import subprocess
from pathlib import Path


def issue(name, authority=None, host="IP:127.0.0.1", subject=None):
    """Writes NAME.crt and NAME.key. Without an authority, it is one."""
    subject = f"CN={name}" if subject is None else subject
    command = ["openssl", "req", "-x509", "-noenc", "-subj", f"/{subject}"]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
    command += ["-out", f"{name}.crt", "-keyout", f"{name}.key"]
    if authority:
        command += ["-CA", f"{authority}.crt", "-CAkey", f"{authority}.key"]
        command += ["-addext", f"subjectAltName={host}", "-addext", "basicConstraints=CA:FALSE"]
    subprocess.run(command, check=True, capture_output=True)


def issue_expired(name):
    issue(name)
    command = ["openssl", "x509", "-in", f"{name}.crt", "-key", f"{name}.key", "-days", "0"]
    Path(f"{name}.crt").write_bytes(subprocess.check_output(command))


def identity(name):
    return ["--tls-cert", f"{name}.crt", "--tls-key", f"{name}.key"]
