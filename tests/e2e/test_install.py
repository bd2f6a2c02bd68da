"""Installing and packaging the build, and what comes with it: libingot, the man page and completions."""

import json
import re
import shlex
import shutil
import sys

import pytest
from help_text import FLAG, commands, flags
from support import BUILD, ROOT, ingot, run
from terminal import Terminal

OFFLINE = {"HF_HUB_OFFLINE": 1}


def needs(program):
    return shutil.which(program) or pytest.skip(f"{program} is not installed")


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    run(ROOT / "scripts" / "package.sh", BUILD, folder)
    return folder


@pytest.fixture(scope="module")
def tree(packages):
    """The archive, unpacked."""
    (archive,) = packages.glob("*.tar.gz")
    run("tar", "-xf", archive, "-C", packages)
    return packages / archive.name.removesuffix(".tar.gz")


def test_install_and_uninstall_touch_only_their_own_files(tree, tmp_path):
    env = {"DESTDIR": tmp_path / "st age", "PREFIX": "/opt/in göt/"}
    top, script = tmp_path / "st age/opt/in göt", ROOT / "scripts" / "install.sh"
    record = top / "share/doc/ingot/installed-files"
    record.parent.mkdir(parents=True)
    (top / "share" / "other").touch()
    (top / "share" / "of an earlier version").touch()
    record.write_text("share/of an earlier version\n")
    run(script, "add", BUILD, env=env)
    assert files_in(top) == files_in(tree) | {"share/other", "share/doc/ingot/installed-files"}
    assert run(top / "bin/ingot", "--version").stdout == ingot("--version").stdout
    run("make", "-C", ROOT, "uninstall", env=env)
    assert files_in(top) == {"share/other"} and not record.parent.exists()
    assert "nothing is installed" in run(script, "remove", env=env, status=1).stderr


def test_modules_are_found_in_the_unpacked_tree(tree, chat_model, tmp_path):
    assert files_in(tree / "lib/ingot") == {module.name for module in BUILD.glob("libingot-*.so")}
    moved = shutil.copytree(tree, tmp_path / "moved here", symlinks=True)
    fakes = BUILD / "tests" / "fake_gpu_libraries"
    (moved / "lib/ingot").mkdir(exist_ok=True)
    shutil.copy(fakes / "libingot-cuda.so", moved / "lib/ingot")
    shutil.copy(fakes / "libcuda.so.1", tmp_path)
    (tmp_path / "link").symlink_to(moved / "bin/ingot")
    report = run(tmp_path / "link", "doctor", "--json", env={**OFFLINE, "LD_LIBRARY_PATH": tmp_path})
    checks = json.loads(report.stdout)["checks"]
    assert checks["gpu"]["found"].startswith("fake GPU")
    assert checks["mpi"]["found"].startswith("found") == (BUILD / "libingot-mpi.so").exists()
    script = "import ctypes, sys; ctypes.CDLL(sys.argv[1]).ingot_open(sys.argv[2].encode(), None, None)\n"
    script += "print(open('/proc/self/maps').read())"
    loaded = run(
        sys.executable, "-c", script, moved / "lib/libingot.so", chat_model, env={"LD_LIBRARY_PATH": tmp_path}
    )
    assert str(moved / "lib/ingot/libingot-cuda.so") in loaded.stdout
    for file in ("bin/ingot", "lib/libingot.so"):
        dynamic = run("readelf", "-d", tree / file).stdout
        assert str(BUILD) not in dynamic and not re.search("NEEDED.*(mpi|cuda|blas)", dynamic)


def test_no_binary_looks_for_libraries_in_the_working_folder(tree):
    built = [BUILD / "ingot", *BUILD.glob("*.so"), *BUILD.glob("tests/test_*"), *BUILD.glob("tests/*/*.so")]
    for file in [*built, tree / "bin/ingot", *tree.glob("lib/**/*.so")]:
        for paths in re.findall(r"\((?:RPATH|RUNPATH)\).*\[(.*)\]", run("readelf", "-d", file).stdout):
            for entry in paths.split(":"):
                assert entry.startswith(("$ORIGIN", "/")) and not entry.startswith(str(BUILD)), (file, paths)


def test_a_moved_build_finds_its_modules_beside_it(tmp_path):
    moved, driver, here = (tmp_path / name for name in ("moved", "driver", "here"))
    for folder in (moved, driver, here):
        folder.mkdir()
    fakes = BUILD / "tests" / "fake_gpu_libraries"
    shutil.copy(BUILD / "ingot", moved)
    shutil.copy(fakes / "libingot-cuda.so", moved)
    shutil.copy(fakes / "libcuda.so.1", driver)
    for junk in ("libjansson.so.4", "libingot-cuda.so", "libingot-mpi.so"):
        (here / junk).write_text("junk")
    report = run(moved / "ingot", "doctor", "--json", env={**OFFLINE, "LD_LIBRARY_PATH": driver}, cwd=here)
    checks = json.loads(report.stdout)["checks"]
    assert checks["gpu"]["found"].startswith("fake GPU") and not checks["mpi"]["found"].startswith("found")


def test_the_library_exports_its_header_and_runs_the_example(tree, chat_model, tmp_path):
    declared = set(
        re.findall(r"^(?!typedef)\w[\w *]*\b(ingot_\w+)\(", (tree / "include/ingot.h").read_text(), re.M)
    )
    exported = run("nm", "-D", "--defined-only", "-j", tree / "lib/libingot.so").stdout.split()
    assert set(exported) == declared and "ingot_open" in declared
    soname = re.search(
        r"SONAME.*\[(libingot\.so\.[\d.]+)\]", run("readelf", "-d", tree / "lib/libingot.so").stdout
    )
    assert (tree / "lib" / soname[1]).exists()
    found = run("pkg-config", "--cflags", "--libs", "ingot", env={"PKG_CONFIG_PATH": tree / "lib/pkgconfig"})
    source = tree / "share/doc/ingot/examples/chat.c"
    run(
        "cc",
        "-std=c99",
        "-Wall",
        "-Wextra",
        "-Werror",
        source,
        *shlex.split(found.stdout),
        "-o",
        tmp_path / "chat",
    )
    env = {"LD_LIBRARY_PATH": tree / "lib"}
    assert run(tmp_path / "chat", chat_model, "Hello", env=env).stdout.endswith("\n")
    assert "no such file" in run(tmp_path / "chat", tmp_path / "absent", "Hello", env=env, status=1).stderr


def test_the_deb_requires_neither_cuda_nor_mpi(packages, tree, tmp_path):
    needs("dpkg-shlibdeps")
    (deb,) = packages.glob("*.deb")
    depends = run("dpkg-deb", "--field", deb, "Depends").stdout
    assert all(name in depends for name in ("libc6 (>=", "libcurl", "libmicrohttpd", "ca-certificates"))
    assert not re.search("mpi|cuda|nvidia|blas|ingot", depends)
    run("dpkg-deb", "--extract", deb, tmp_path)
    assert {name for name in files_in(tree) if not name.startswith("share")} < files_in(tmp_path / "usr")
    assert (tmp_path / "usr/share/zsh/vendor-completions/_ingot").exists()


def test_the_man_page_has_every_flag_and_example(tree):
    page = tree / "share/man/man1/ingot.1"
    complaints = run(needs("mandoc"), "-T", "lint", "-W", "warning", page, status=None).stdout.splitlines()
    assert [line for line in complaints if "missing date" not in line] == []  # it would differ in each build
    text = re.sub(".\b", "", run("mandoc", "-T", "utf8", page).stdout)
    sections = dict(re.findall(r"^   ingot (\w+)(.*?)(?=^ {0,3}\S)", text, re.M | re.S))
    for name, help in commands().items():
        assert set(flags(name)) - {"-h", "--help", "-v", "--verbose"} <= set(re.findall(FLAG, sections[name]))
        assert help.split("example:")[1].strip() in sections[name]


COMPLETED = {
    "ingot conv": "ingot convert",
    "ingot help doc": "ingot help doctor",
    "ingot serve --max-conn": "ingot serve --max-connections",
    "ingot run --device cu": "ingot run --device cuda",
    "ingot convert x -q iq4_x": "ingot convert x -q iq4_xs",
    "ingot convert --imatrix some": "ingot convert --imatrix some.gguf",
    "ingot cache ver": "ingot cache verify",
    "ingot run som": "ingot run some.gguf",
}


@pytest.mark.parametrize("shell", ["bash", "zsh"])
def test_tab_completes(tree, tmp_path, shell):
    (tmp_path / "some.gguf").touch()
    options, load = {
        "bash": ("--norc", f"source {tree}/share/bash-completion/completions/ingot"),
        "zsh": ("-f", f"fpath+={tree}/share/zsh/site-functions; autoload compinit; compinit -uD"),
    }[shell]
    with Terminal(needs(shell), options, env={"HOME": str(tmp_path)}) as terminal:
        terminal.type(f'cd; {load}; ingot() {{ echo "<<"ingot "$*>>"; }}; ingot ready\n')
        terminal.expect("<<ingot ready>>")
        for typed, line in COMPLETED.items():
            terminal.type(typed + "\t\n")
            assert terminal.expect("<<(ingot .*?)>>")[1].decode().rstrip("=") == line


def test_fish_completes(tree, tmp_path):
    (tmp_path / "some.gguf").touch()
    lines = [f"source {tree}/share/fish/vendor_completions.d/ingot.fish"]
    lines += [f"complete -C '{typed}' | cut -f 1" for typed in COMPLETED]
    result = run(needs("fish"), "--no-config", "-c", "\n".join(lines), cwd=tmp_path, env={"HOME": tmp_path})
    assert result.stdout.split() == [line.split()[-1] for line in COMPLETED.values()] and not result.stderr
