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


def postdated(name):
    """A certificate for NAME.key from the authority "ca", which begins in 2200."""
    Path("index").touch()
    Path("ca.conf").write_text(
        "[ca]\ndefault_ca=ca\ndatabase=index\nnew_certs_dir=.\nrand_serial=yes\n"
        "default_md=sha256\npolicy=policy\n[policy]\nCN=supplied\n"
    )
    request = ["openssl", "req", "-new", "-key", f"{name}.key", "-subj", f"/CN={name}"]
    subprocess.check_call([*request, "-out", "request.csr"])
    command = ["openssl", "ca", "-batch", "-notext", "-config", "ca.conf", "-in", "request.csr"]
    command += ["-cert", "ca.crt", "-keyfile", "ca.key"]
    command += ["-startdate", "22000101000000Z", "-enddate", "22010101000000Z"]
    return subprocess.check_output(command, text=True)


def identity(name):
    return ["--tls-cert", f"{name}.crt", "--tls-key", f"{name}.key"]
