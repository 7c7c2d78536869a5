"""An installation that was staged with DESTDIR and then moved."""

import os
import re
import shutil

import pytest

from harness import ROOT, need
from harness.build import open_directory
from installed import USER_OUTPUT, USER_PROGRAM, check_demo, check_pkg_config, run

OPTION = r"(?<![\w-])--?[a-zA-Z][-a-z]*\b"


@pytest.fixture(scope="module")
def prefix(build):
    top = open_directory(0o755)
    # Naming the only component leaves alone the manifest of the user's own installation.
    run("cmake", "--install", build.tree, "--component", "Unspecified", "--prefix", "/opt/verbena",
        env={"DESTDIR": str(top)})
    assert [path.name for path in top.iterdir()] == ["opt"]
    yield (top / "opt/verbena").rename(top / "moved")
    shutil.rmtree(top)


@pytest.fixture(scope="module")
def commands(prefix):
    listing = run(prefix / "bin/verbena", "--help").split("Commands:")[1].split("\n\n")[0]
    return re.findall(r"^  (\w+)", listing, re.M)


def manual(prefix, name, section):
    need("lowdown", "mandoc")
    page = prefix / f"share/man/man{section}/{name}.{section}"
    run("mandoc", "-Tlint", "-Werror", page)
    return re.sub(".\b", "", run("mandoc", "-Tascii", "-Owidth=500", page))


def test_the_demo_runs(prefix, lo_host):
    check_demo(lo_host, prefix)


@pytest.mark.parametrize("command, layer", [("trace", "watch"), ("check", "check")])
def test_the_watch_layers_are_found(prefix, lo_host, command, layer):
    shown = lo_host.run([prefix / "bin/verbena", command, "--", "cat", "/proc/self/maps"])
    assert f"{prefix}/lib/verbena/libverbena-{layer}.so" in shown.stdout


def test_no_file_leads_back_to_the_build(prefix, build):
    for path in prefix.rglob("*"):
        if path.suffix in (".pc", ".cmake"):
            assert not re.search(f"{re.escape(str(ROOT))}/|/opt/verbena", path.read_text()), path
    for pattern in "bin/*", "lib/lib*.so", "lib/verbena/*":
        assert str(build.tree) not in run("readelf", "--dynamic", *prefix.glob(pattern))


@pytest.mark.parametrize("compiler, suffix",
                         [("cc", "c"), pytest.param("g++", "cc", marks=pytest.mark.ci)])
def test_a_program_builds_through_pkg_config(prefix, tmp_path, compiler, suffix):
    check_pkg_config(prefix, tmp_path, compiler, suffix)


def test_a_program_builds_through_cmake(prefix, tmp_path):
    (tmp_path / "user.c").write_text(USER_PROGRAM)
    (tmp_path / "CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.20)
        project(user C)
        find_package(verbena 0.1 REQUIRED)
        add_executable(user user.c)
        target_link_libraries(user verbena::wire verbena::iser)""")
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path / "build")
    assert run(tmp_path / "build/user") == USER_OUTPUT


def test_links_between_the_installed_pages_lead_somewhere(prefix):
    broken = []
    for page in (prefix / "share/doc/verbena").rglob("*.md"):
        for target in re.findall(r"\]\(([^)#:\s]+)[)#]", page.read_text()):
            in_source = ROOT / page.relative_to(prefix / "share/doc/verbena").parent / target
            is_installed = in_source.resolve().relative_to(ROOT).parts[0] in ("docs", "examples")
            if not (page.parent / target if is_installed else in_source).exists():
                broken.append(f"{page.name}: {target}")
    assert not broken


def test_links_to_headings_find_them():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

    assert not [f"{page.name}: {target}#{anchor}"
                for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"))
                for target, anchor in re.findall(r"\]\(([^)#:\s]*)#([^)]+)\)", page.read_text())
                if anchor not in anchors(page.parent / (target or page.name))]


def test_examples_can_be_copied_from_the_manual_pages(prefix):
    """groff may print a bare hyphen or apostrophe as a typographer's, which no shell knows."""
    need("lowdown")
    pages = "".join(page.read_text() for page in prefix.glob("share/man/man?/*"))
    examples = "".join(re.findall(r"^\.EX\n(.*?)^\.EE$", pages, re.M | re.S))
    assert r"\-\-explain" in examples and not re.findall(r".*(?:'|(?<!\\)-).*", examples)


def test_every_option_of_every_help_is_in_its_manual_page(prefix, commands):
    missing = []
    for command in ["", *commands]:
        text = run(prefix / "bin/verbena", *command.split(), "--help")
        assert "\nExamples:\n" in text, command
        page = manual(prefix, f"verbena-{command}".rstrip("-"), 1)
        for heading in "NAME", "SYNOPSIS", "DESCRIPTION", "OPTIONS", "EXAMPLES", "EXIT STATUS":
            assert f"\n{heading}\n" in page, command
        # Several commands take the options of run, and say so.
        if "verbena-run(1)" in page.split("\nOPTIONS\n")[1].split("\nEXAMPLES\n")[0]:
            page += manual(prefix, "verbena-run", 1)
        text = re.sub(r" -(\w)\1+\b", r" -\1", text)  # -ttt is -t, three times
        options = set(re.findall(OPTION, text)) - set(re.findall(OPTION, page))
        missing += [f"{command} {option}" for option in sorted(options)]
    assert not missing


def test_every_help_has_the_same_style(prefix, commands):
    for command in commands:
        text = run(prefix / "bin/verbena", command, "--help")
        assert "\n\nOptions:\n" in text, command
        assert max(map(len, text.splitlines())) <= 90, command
        for entry in re.findall(r"^  -.*(?:\n {26}.*)*", text, re.M):
            assert re.fullmatch(r"  -\S+( \S+)*\s{2,}([A-Z]|iWARP).*\.", entry, re.S), entry


def test_the_overview_names_every_page(prefix, commands):
    page = manual(prefix, "verbena", 1)
    names = [f"verbena-{command}(1)" for command in commands]
    for library in "libverbena-wire", "libverbena-iser":
        assert f"{library} - " in manual(prefix, library, 3)
        names.append(f"{library}(3)")
    assert not [name for name in names if name not in page]


@pytest.mark.parametrize("line, expected", [
    ("ana", "analyze"),
    ("help d", "demo doctor dump"),
    ("run --tra", "--transport"),
    ("run --transport ", "iwarp roce"),
    ("run --transport=i", "iwarp"),
    ("run --port-space ", "separate unified"),
    ("run --capture tr", "trace.pcap"),
    ("run --address ", ""),
    ("run --wire verben", "verbena"),
    ("run --transport iwarp -- verben", "verbena"),
    ("run --transport=iwarp verbena ana", "analyze"),
    ("demo --fau", "--fault"),
    ("env --format ", "dotenv sh"),
    ("dump -r tr", "trace.pcap"),
    ("dump --js", "--json"),
    ("dump -i verb", "verbena0"),
    ("dump --color a", "always auto"),
    ("analyze tr", "trace.pcap"),
    ("analyze trace.pcap --fail-on w", "warning"),
    ("stat --sysfs ", "folder"),
    ("stat --inter", "--interval"),
    ("ping --ser", "--serve"),
    ("iser ", "copy info ls serve"),
    ("iser serve --iq", "--iqn"),
    ("iser serve --chap-secret-file tr", "trace.pcap"),
])
def test_completion(prefix, tmp_path, line, expected):
    library = "/usr/share/bash-completion/bash_completion"
    if not os.path.exists(library):
        pytest.skip("needs bash-completion")
    (tmp_path / "trace.pcap").touch()
    (tmp_path / "folder").mkdir()
    words = " ".join(f"'{word}'" for word in f"verbena {line}".replace("=", " = ").split(" "))
    script = f"""
        . {library}; . {prefix}/share/bash-completion/completions/verbena
        compopt() {{ :; }}
        COMP_LINE='verbena {line}' COMP_WORDS=({words})
        COMP_POINT=${{#COMP_LINE}} COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
        _verbena; echo "${{COMPREPLY[@]}}" """
    offered = run("bash", "-c", script, cwd=tmp_path, env={"PATH": f"{prefix}/bin:/usr/bin:/bin"})
    assert sorted(set(offered.split())) == expected.split()
