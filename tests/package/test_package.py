"""Unpacks the Debian packages in a scratch root, and builds another project against them."""

import re

import pytest
from consumer_project import check_both_programs, configure
from processes import BUILD, need, output_of, run


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    need("dpkg-shlibdeps")
    folder = tmp_path_factory.mktemp("packages")
    output_of("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", folder)
    return {file.name.split("_")[0]: file for file in folder.glob("*.deb")}


@pytest.fixture(scope="module")
def usr(packages, tmp_path_factory):
    root = tmp_path_factory.mktemp("a root")
    for package in packages.values():
        output_of("dpkg-deb", "--extract", package, root)
    return root / "usr"


def files_under(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


def test_the_programs_need_libraries_and_no_headers(packages):
    assert packages.keys() == {"blockscale", "libblockscale-dev"}
    needs = output_of("dpkg-deb", "--field", packages["blockscale"], "Depends")
    assert all(library in needs for library in ("libgrpc++", "libhwy", "libtbb"))
    assert not re.search(r"-dev\b|cuda", needs)


def test_every_file_is_under_the_projects_name(usr):
    files = files_under(usr)
    assert [file for file in files if "blockscale" not in file] == []
    assert [folder.name for folder in (usr / "include").iterdir()] == ["blockscale"]
    assert files_under(usr / "bin") == {"blockscale", "blockscale-load", "blockscale-server"}


def test_cmake_installs_the_same_programs_and_they_run(usr, tmp_path):
    output_of("cmake", "--install", BUILD, "--prefix", tmp_path)
    assert files_under(tmp_path) == files_under(usr)
    assert "cpu" in output_of(tmp_path / "bin/blockscale", "info", "--device", "cpu")


def test_another_project_quantizes_with_the_client_and_the_kernels(usr, tmp_path):
    output_of(*configure(tmp_path, f"-DCMAKE_PREFIX_PATH={usr}"))
    output_of("cmake", "--build", tmp_path)
    check_both_programs(tmp_path, usr / "bin/blockscale-server")

    def without(part, *packages):
        options = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{package}=ON" for package in packages]
        return run(*configure(tmp_path, "-UCMAKE_DISABLE_*", f"-DPARTS={part}", *options))

    assert without("client", "hwy", "TBB", "CUDAToolkit").returncode == 0
    assert without("kernels", "gRPC", "Protobuf").returncode == 0
    assert "server is not one of client, kernels" in without("server").stderr
