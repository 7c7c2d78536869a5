"""Each chapter, done as a reader would: its commands, its mistake, and the code that it quotes.

With VERBENA_TEST_UPDATE=1, output that has changed is written into the page instead.
"""

import os
import re
import shutil

import pytest

from harness import need
from transcripts import CHAPTERS, EXAMPLES, FENCE, apply_diff, essence, parse, play, render

chapters = pytest.mark.parametrize("page", CHAPTERS, ids=lambda page: page.stem)


def program_of(page):
    return page.stem.split("-")[1] + ".c"


def test_every_program_has_a_chapter():
    assert sorted(map(program_of, CHAPTERS)) == sorted(path.name for path in EXAMPLES.glob("*.c"))


@chapters
def test_quoted_code_is_in_the_programs(page):
    def unindented(text):
        return re.sub(r"^ +", "", text, flags=re.M)

    sources = [EXAMPLES / program_of(page), *EXAMPLES.glob("*.h")]
    quotes = [body for kind, body in FENCE.findall(page.read_text()) if kind == "c"]
    assert quotes
    for quote in quotes:
        assert any(unindented(quote) in unindented(path.read_text()) for path in sources), quote


@chapters
def test_the_commands_print_what_the_chapter_shows(page, lo_host):
    need("cc")
    for path in EXAMPLES.glob("*.[ch]"):
        shutil.copyfile(path, lo_host.dir / path.name)
        (lo_host.dir / path.name).chmod(0o644)
    text = page.read_text()
    mistaken = explained = False
    for kind, body in FENCE.findall(text):
        if kind == "diff":
            apply_diff(body, lo_host.dir / program_of(page))
            mistaken = True
        elif kind == "console":
            quoted = parse(body)
            real = play(lo_host, quoted)
            same = list(map(essence, real)) == list(map(essence, quoted))
            if not same and os.environ.get("VERBENA_TEST_UPDATE"):
                text = text.replace(body, render(real))
                page.write_text(text)
            else:
                assert list(map(essence, real)) == list(map(essence, quoted)), render(real)
            assert any(step.status for step in real) == mistaken, render(real)
            explained = mistaken and "\nverbena: " in render(real)
    assert explained, "a chapter ends with a mistake that --explain explains"
