"""The package as pip installs it, and the examples on that copy."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from e2e.conftest import BIN, ROOT


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def pip(*arguments):
    return run(sys.executable, "-m", "pip", *arguments)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's files that git does not ignore, committed."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("client/python", "proto"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", ".gitignore", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-C", folder]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=test"]):
        run(*git, *step)
    return f"git+file://{folder}"


@pytest.fixture(scope="module")
def installed(repository, tmp_path_factory):
    """A Python that has only what pip gave it for the repository's URL."""
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    pip("--python", folder / "bin/python", "install", "--no-compile", repository)
    return folder


def example(installed, name):
    path = shutil.copy(ROOT / "client/python/examples" / name, ".")
    return run(installed / "bin/python", path, env={"PATH": f"{BIN}:{os.defpath}"})


def errors_in(output):
    return [float(error) for error in re.findall(r"relative error (\S+)", output)]


def test_the_layer_example(installed):
    expected = [0.027, 0.026, 0.114, 0.095]
    assert errors_in(example(installed, "quantize_layer.py")) == pytest.approx(expected, rel=0.1)


def test_the_linear_example(installed):
    assert errors_in(example(installed, "resident_linear.py")) == pytest.approx([0.1] * 3, rel=0.1)


def test_the_sharded_example(installed):
    assert "shards equal the whole" in example(installed, "sharded_cast.py")


def test_a_wheel_of_the_subdirectory_installs_the_same_package(repository, installed, client):
    pip("wheel", "--no-deps", "--no-build-isolation", f"{repository}#subdirectory=client/python")
    (wheel,) = Path().glob(f"blockscale-{client.info().version}-py3-none-any.whl")
    assert "blockscale/py.typed" in zipfile.ZipFile(wheel).namelist()
    pip("install", "--no-deps", "--no-compile", "--target", "target", wheel)
    (package,) = installed.glob("lib/*/site-packages/blockscale")
    run("diff", "--recursive", "--exclude=__pycache__", package, "target/blockscale")
    projects = [ROOT / "pyproject.toml", ROOT / "client/python/pyproject.toml"]
    root, inner = (tomllib.loads(path.read_text()) for path in projects)
    assert (root["project"], root["build-system"]) == (inner["project"], inner["build-system"])
