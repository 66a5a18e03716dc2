"""Certificates for tests, in the working folder."""

import subprocess


def issue(name, authority=None, host="IP:127.0.0.1", subject=None):
    """Writes NAME.crt and NAME.key. Without an authority, it is one."""
    command = ["openssl", "req", "-x509", "-noenc", "-subj", f"/CN={subject or name}"]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
    command += ["-out", f"{name}.crt", "-keyout", f"{name}.key"]
    if authority:
        command += ["-CA", f"{authority}.crt", "-CAkey", f"{authority}.key"]
        command += ["-addext", f"subjectAltName={host}", "-addext", "basicConstraints=CA:FALSE"]
    subprocess.run(command, check=True, capture_output=True)


def identity(name):
    return ["--tls-cert", f"{name}.crt", "--tls-key", f"{name}.key"]
