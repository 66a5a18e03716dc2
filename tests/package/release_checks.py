"""The checks that build everything again. scripts/test-release runs them; CI does not."""

import json
import os
import re
import shutil

import pytest
from consumer_project import CODES_AND_SCALE, SOURCE, check_both_programs, configure
from processes import BUILD, ROOT, eventually, free_ports, output_of, run, running, self_signed

AN_HOUR = 3600
CCACHE = {"CMAKE_CXX_COMPILER_LAUNCHER": "ccache", "CCACHE_BASEDIR": str(ROOT)}
NO_GPU = ("-DBLOCKSCALE_CUDA=OFF", "-DBLOCKSCALE_HIP=OFF")
TOKEN = "a-token-for-this-test"


def build(folder, *targets):
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", os.cpu_count())
    output_of("cmake", "--build", folder, "-j", jobs, "-t", *targets, env=CCACHE, timeout=AN_HOUR)


def serves_over_tls(folder, start, seen_as):
    """`start` is the words before a program's name. The programs see `folder` as `seen_as`."""
    self_signed(folder, "server")
    (folder / "tokens").write_text(f"test {TOKEN}\n")
    for file in folder.iterdir():
        file.chmod(0o644)
    address, health = (f"127.0.0.1:{port}" for port in free_ports(2))
    log = folder / "log"
    with running(
        log,
        *(*start, "blockscale-server", "--listen", address, "--health-listen", health),
        *("--tls-cert", f"{seen_as}/server.crt", "--tls-key", f"{seen_as}/server.key"),
        *("--tokens", f"{seen_as}/tokens", "--metrics-listen", "127.0.0.1:0"),
    ) as server:
        eventually(lambda: "listening on" in log.read_text(), log.read_text)
        load = (*start, "blockscale-load", "--server", address, "--tls-ca", f"{seen_as}/server.crt")
        load += ("--shape=1024x2048", "--requests=3", "--verify", "--json")
        assert json.loads(output_of(*load, env={"BLOCKSCALE_TOKEN": TOKEN}))["verified"] == 3
        assert json.loads(run(*load).stdout)["errors_by_code"] == {"UNAUTHENTICATED": 3}
        server.terminate()
        assert server.wait(60) == 0


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    """Runs buildah on a store of its own, which has a minimal Debian 12 as `base`."""
    folder = tmp_path_factory.mktemp("buildah")
    store = ("--storage-driver=vfs", f"--root={folder}/store", f"--runroot={folder}/run")

    def call(*words):
        env = {"BUILDAH_ISOLATION": "chroot"}
        return output_of("buildah", *store, *words, env=env, timeout=AN_HOUR).strip()

    debian = BUILD / "tools/debian"
    if not debian.exists():
        output_of("debootstrap", "--variant=minbase", "bookworm", folder / "debian")
        shutil.move(folder / "debian", debian)
    container = call("from", "scratch")
    call("add", container, debian, "/")
    call("commit", "--rm", container, "base")
    yield call
    shutil.rmtree(folder)


def test_the_cpu_image_serves_as_its_user_on_a_read_only_root(buildah, tmp_path):
    cache = output_of("ccache", "--get-config", "cache_dir").strip()
    os.makedirs(cache, exist_ok=True)
    buildah(
        *("build", "--pull-never", f"--volume={cache}:/ccache"),
        *("--build-arg=BUILD_BASE=base", "--build-arg=BASE=base"),
        *("--file", ROOT / "deploy/Dockerfile", "--tag=blockscale", ROOT),
    )
    config = json.loads(buildah("inspect", "--type=image", "blockscale"))["OCIv1"]["config"]
    assert config["Entrypoint"] == ["blockscale-server"]
    root = buildah("mount", buildah("from", "--pull-never", "blockscale"))

    # `buildah run` has no read-only root. These are the mounts that the chart's pods get.
    enter = """
        mount --bind "$1" "$1"
        mount -o remount,bind,ro "$1"
        mount -t proc proc "$1/proc"
        mount -t tmpfs tmpfs "$1/tmp"
        mount --bind "$2" "$1/mnt"
        root=$1 user=$3
        shift 3
        exec chroot --userspec="$user" "$root" "$@"
    """
    tmp_path.chmod(0o755)
    start = ("unshare", "--mount", "sh", "-ec", enter, "sh", root, tmp_path, config["User"])
    assert output_of(*start, "id", "-u") == "65532\n"
    assert "Read-only file system" in run(*start, "touch", "/var/tmp/file").stderr
    assert run(*start, "which", "c++").returncode == 1
    assert "cpu" in output_of(*start, "blockscale", "info")
    serves_over_tls(tmp_path, start, "/mnt")


def test_the_packages_bring_all_that_a_project_needs_on_a_bare_system(buildah, tmp_path):
    folder = ROOT / "build-package"
    options = ("-G", "Ninja", "-DBLOCKSCALE_TESTS=OFF", *NO_GPU)
    output_of("cmake", "-S", ROOT, "-B", folder, *options, env=CCACHE)
    build(folder, "package")
    script = """
        exec 3>&1 >&2
        apt-get update -qq
        apt-get install -y -qq --no-install-recommends /packages/*.deb cmake g++ make
        cmake -S /consumer -B /build
        cmake --build /build
        /build/local >&3
    """
    mounts = (f"--volume={folder}:/packages:ro", f"--volume={SOURCE}:/consumer:ro")
    container = buildah("from", "--pull-never", "base")
    assert buildah("run", *mounts, container, "sh", "-ec", script) == CODES_AND_SCALE


def test_a_project_fetches_the_last_commit_and_quantizes(tmp_path):
    commit = output_of("git", "rev-parse", "HEAD", cwd=ROOT).strip()
    folder = tmp_path / "build"
    output_of(*configure(folder, f"-DGIT_URL={ROOT.as_uri()}", f"-DGIT_TAG={commit}", *NO_GPU))
    build(folder, "local", "remote")
    check_both_programs(folder, "blockscale-server")
    output_of("cmake", "--install", folder, "--prefix", tmp_path / "prefix")
    assert not (tmp_path / "prefix").exists(), "it adds to the other project's install"


def test_it_builds_and_serves_with_conda_forges_libraries(tmp_path):
    prefix, folder = BUILD / "tools/conda", ROOT / "build-conda"
    output_of(
        *("micromamba", "update" if prefix.exists() else "create", "--yes", "--prefix", prefix),
        *("--channel", "conda-forge", "cli11", "libgrpc", "libhwy", "nlohmann_json"),
        *("prometheus-cpp", "spdlog", "tbb-devel"),
    )
    link = f"-DCMAKE_EXE_LINKER_FLAGS=-L{prefix}/lib -Wl,-rpath,{prefix}/lib"
    found_there = (f"-DCMAKE_PREFIX_PATH={prefix}", link)
    # Unoptimised, for speed. Conda's Abseil links only with NDEBUG.
    found_there += ("-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_CXX_FLAGS_RELEASE=-DNDEBUG")
    options = ("-G", "Ninja", "-DBLOCKSCALE_TESTS=OFF", *NO_GPU)
    output_of("cmake", "-S", ROOT, "-B", folder, *options, *found_there, env=CCACHE)
    build(folder, "all")
    installed, secrets = tmp_path / "installed", tmp_path / "secrets"
    output_of("cmake", "--install", folder, "--prefix", installed)
    server = installed / "bin/blockscale-server"
    assert re.search(rf"libgrpc\+\+\S* => {re.escape(str(prefix))}", output_of("ldd", server))

    secrets.mkdir()
    serves_over_tls(secrets, ("env", f"PATH={installed}/bin"), secrets)
    project = tmp_path / "project"
    output_of(*configure(project, *found_there, f"-Dblockscale_ROOT={installed}"))
    build(project, "all")
    check_both_programs(project, server)
