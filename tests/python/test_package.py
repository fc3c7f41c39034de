"""wick as another project gets it: installed, packaged, or fetched from a git URL."""

import os
import shlex
import shutil
import subprocess

import pytest
import wick
from test_command_line import write_data

EXAMPLE = wick.ROOT / "examples/mnist.c"
on_cpu_only = pytest.mark.skipif(wick.DEVICE != "cpu", reason="no device takes part")


def shell(*words, **environment):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Installed in one place and then moved, as an unpacked tarball is."""
    folder = tmp_path_factory.mktemp("installed")
    shell("cmake", "--install", wick.BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


def expect_training(program, folder, **environment):
    data = folder / "digits" if (folder / "digits").exists() else write_data(folder / "digits")
    assert "test accuracy" in shell(program, data, folder / "digits.h5", **environment)


def build_project(folder, lines, *options):
    shutil.copy(EXAMPLE, folder)
    start = ["cmake_minimum_required(VERSION 3.22)", "project(user C)"]
    programs = [
        f"add_executable(with_{name} mnist.c)\ntarget_link_libraries(with_{name} wick::{name} m)"
        for name in ["wick", "static"]
    ]
    (folder / "CMakeLists.txt").write_text("\n".join(start + lines + programs))
    shell("cmake", "-S", folder, "-B", folder / "build", *options)
    shell("cmake", "--build", folder / "build")
    assert "libwick" not in shell("ldd", folder / "build/with_static")
    expect_training(folder / "build/with_wick", folder)
    expect_training(folder / "build/with_static", folder)


def test_find_package(prefix, tmp_path):
    build_project(tmp_path, ["find_package(wick 0.1 REQUIRED)"], f"-DCMAKE_PREFIX_PATH={prefix}")


@on_cpu_only
def test_the_component_for_mpi(prefix, tmp_path):
    assert "mpi" not in shell("ldd", next(prefix.rglob("libwick.so.0")), prefix / "bin/wick").replace(str(prefix), "")
    shutil.copy(wick.ROOT / "examples/mpi/heat.c", tmp_path)
    lines = ["cmake_minimum_required(VERSION 3.22)", "project(user C)", "find_package(wick REQUIRED COMPONENTS mpi)"]
    lines += ["add_executable(heat heat.c)", "target_link_libraries(heat wick::mpi)"]
    (tmp_path / "CMakeLists.txt").write_text("\n".join(lines))
    shell("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    shell("cmake", "--build", tmp_path / "build")
    assert "on 512 cells" in shell(*wick.mpirun(2), tmp_path / "build/heat")


def test_pkg_config(prefix, tmp_path):
    folder = next(prefix.rglob("wick.pc")).parent
    for form in [[], ["--static"]]:
        flags = shlex.split(shell("pkg-config", "--cflags", "--libs", *form, "wick", PKG_CONFIG_PATH=str(folder)))
        flags = ["-l:libwick.a" if form and flag == "-lwick" else flag for flag in flags]
        shell("cc", EXAMPLE, *flags, "-lm", "-o", tmp_path / "program")
        expect_training(tmp_path / "program", tmp_path, **({} if form else {"LD_LIBRARY_PATH": str(folder.parent)}))


@on_cpu_only
def test_fetch_content(tmp_path):
    origin = tmp_path / "origin"
    for name in ["cmake", "include", "src"]:
        shutil.copytree(wick.ROOT / name, origin / name)
    shutil.copy(wick.ROOT / "CMakeLists.txt", origin)
    for words in ["init -b main", "add .", "-c user.name=test -c user.email= -c commit.gpgsign=false commit -m wick"]:
        shell("git", "-C", origin, *words.split())
    lines = [
        "include(FetchContent)",
        f"FetchContent_Declare(wick GIT_REPOSITORY {origin.as_uri()} GIT_TAG main)",
        "FetchContent_MakeAvailable(wick)",
    ]
    build_project(tmp_path, lines, "-DWICK_CUDA=OFF", "-DCMAKE_BUILD_TYPE=Debug", "-DCMAKE_C_FLAGS_DEBUG=")


@on_cpu_only
def test_both_libraries_export_the_same_symbols_and_only_wicks(prefix):
    shared, static = (
        {line.split()[-1] for line in shell("nm", "--defined-only", flag, next(prefix.rglob(name))).splitlines()}
        for flag, name in [("-AD", "libwick.so.0"), ("-Ag", "libwick.a")]
    )
    assert shared == static and "wick_load_sized" in shared and all(name.startswith("wick_") for name in shared)


@on_cpu_only
@pytest.mark.parametrize("compiler", ["cc -xc -std=c11", "c++ -xc++ -std=c++11", "c++ -xc++ -std=c++20"])
def test_each_header_compiles_alone(prefix, compiler):
    headers = list(prefix.glob("include/wick/*.h"))
    assert len(headers) == len(list(wick.ROOT.glob("include/wick/*.h")))
    flags = ["-Wall", "-Wextra", "-Wpedantic", "-Werror", "-Wno-unused-function", "-fsyntax-only"]
    flags += ["-DOMPI_SKIP_MPICXX", *shlex.split(shell("pkg-config", "--cflags", "mpi-c"))]
    shell(*compiler.split(), *flags, "-I", prefix / "include", *headers)


@on_cpu_only
def test_the_tarball_and_the_deb_run(tmp_path):
    shell("cpack", "--config", wick.BUILD / "CPackConfig.cmake", "-B", tmp_path)
    shell("tar", "-xf", next(tmp_path.glob("*.tar.gz")), "-C", tmp_path, "--one-top-level=tar", "--strip-components=1")
    package = next(tmp_path.glob("*.deb"))
    shell("dpkg-deb", "--extract", package, tmp_path / "deb")
    needs = shell("dpkg-deb", "--field", package, "Depends")
    assert "libjansson" in needs and "mpi" not in needs
    for root in [tmp_path / "tar", tmp_path / "deb/usr"]:
        assert "235146 parameters" in shell(root / "bin/wick", "inspect", "mnist-mlp")
        assert (root / "share/man/man1/wick.1").exists()
        assert "MIT" in (root / "share/doc/wick/LICENSE").read_text()
