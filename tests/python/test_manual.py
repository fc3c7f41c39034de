"""The manual against the product: its C compiles, and it has every option."""

import re
import subprocess

import pytest
import wick
from test_command_line import run, write_data

pytestmark = pytest.mark.skipif(wick.DEVICE != "cpu", reason="no device takes part")
PAGES = [wick.ROOT / "README.md", *sorted(wick.ROOT.glob("docs/*.md"))]
SNIPPETS = {
    f"{page.name}-{number}": snippet
    for page in PAGES
    for number, snippet in enumerate(re.findall(r"^```(c|cpp)\n(.*?)^```$", page.read_text(), re.S | re.M), 1)
}
# What a fragment may take for granted.
SURROUNDINGS = """
#include <stdio.h>
#include <wick/wick.h>
extern wick_graph *g;
extern wick_node x;
extern wick_model *model, *on_cpu, *target;
extern wick_data *data;
extern float *states, *values, *slopes;
extern void *simulator, *my_pool;
void simulate(void *simulator, float *inputs, float *targets, int64_t count);
void *pool_take(void *pool, size_t bytes);
void pool_return(void *pool, void *memory);
"""


def as_source(code):
    """A fragment's functions stay outside, and its statements go into one."""
    if "int main(" in code:
        return code
    function = re.compile(r"^#include [^\n]*|^static [^=]*?\{(?:[^\n]*\}$|.*?^\}$)", re.S | re.M)
    functions, statements = "\n".join(function.findall(code)), function.sub("", code)
    return f"{SURROUNDINGS}{functions}\nvoid fragment(void) {{\n{statements}}}\n"


def compile_snippet(language, code, *options):
    compiler = ["cc", "-xc", "-std=c11"] if language == "c" else ["c++", "-xc++", "-std=c++11"]
    flags = ["-Wall", "-Wpedantic", "-Werror", "-Wno-unused", "-I", wick.ROOT / "include"]
    if "<wick/mpi.h>" in code:
        flags += subprocess.check_output(["pkg-config", "--cflags", "mpi-c"], text=True).split()
    done = subprocess.run([*compiler, *flags, "-", *options], input=as_source(code), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", SNIPPETS)
def test_the_snippet_compiles(name):
    compile_snippet(*SNIPPETS[name], "-fsyntax-only")


def run_program(name, folder):
    compile_snippet(*SNIPPETS[name], "-o", folder / "program", f"-L{wick.BUILD}", "-lwick", f"-Wl,-rpath,{wick.BUILD}")
    return subprocess.run([folder / "program"], cwd=folder, capture_output=True, text=True, check=True).stdout


def test_the_first_program_runs(tmp_path):
    (tmp_path / "data").mkdir()
    write_data(tmp_path / "data/mnist")
    run_program("README.md-1", tmp_path)
    assert "trained for 40 steps" in run("inspect", tmp_path / "digits.h5")


def test_the_tutorials_program_learns(tmp_path):
    printed = run_program("tutorial.md-1", tmp_path)
    assert float(printed.split()[-1]) == pytest.approx(0.5 * -0.8, abs=0.03)


def options_in(text):
    return set(re.findall(r"--([a-z][a-z-]*)", text)) - {"help", "version"}


def test_the_help_the_man_page_and_the_manual_have_the_programs_options():
    sources = "".join((wick.ROOT / "cli" / name).read_text() for name in ["main.c", "convert.c"])
    taken = set(re.findall(r'\{"([a-z-]+)", \.\w+ = &', sources))
    commands = re.findall(r"^  ([a-z]+)   ?", run("--help"), re.M)
    man = subprocess.run(["groff", "-man", "-Tascii", "-P-cbou", "-ww", wick.ROOT / "cli/wick.1"], capture_output=True)
    manual = "".join((wick.ROOT / "docs" / name).read_text() for name in ["command-line.md", "weights.md"])
    assert not man.stderr and {"train", "generate", "convert"} <= set(commands)
    assert options_in("".join(run(command, "--help") for command in [*commands, "gradcheck"])) == taken
    assert options_in(man.stdout.decode()) == taken <= options_in(manual)
