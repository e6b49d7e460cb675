"""A recipe's text as its author meant it, before a forum, a terminal or an editor had it."""

from __future__ import annotations

import re
from difflib import SequenceMatcher
from functools import lru_cache

from autotune.files import FENCE, repair_paste, repair_yaml, unix_lines
from autotune.recipes.read.kinds import RECIPE_KEY, holds_a_server, kind_of
from autotune.recipes.text.shell import ShellError, commands

_SSH = re.compile(r"""(?m)^[ \t]*+ssh [^\n]{1,200}?[ \t](?=["'](?:sudo )?docker (?:run|create)\s)""")
# A line of an earlier block that the server's command may depend on, and that does nothing else.
_PREPARES = re.compile(r"""\s*((export )?\w+=("[^"`(]*"|'[^']*'|[^\s`('"]*)|(source|\.|cd) [^\s;&|`(]+)\s*(#.*)?""")
_PROMPT = re.compile(
    r"^[ \t]*+(?:\(\w+\) )?(?:[\w.-]+@[\w.-]+[: ][^\s$#]* ?[$#%]|[$%\u276f])[ \t]+(?=\S)", re.MULTILINE
)


@lru_cache(maxsize=32)  # a plan renders the same few texts hundreds of times
def tidy(text: str) -> str:
    """Clean text comes back as it is, but for its line ends. Every line keeps its number."""
    text = _without_prose(unix_lines(text).lstrip("\ufeff"))
    as_shell = _without_ssh(_without_prompts(_mend_continuations(repair_paste(text))))
    as_shell = re.sub(r"(?m)(?<= )[`^][ \t]{0,80}$", r"\\", as_shell)  # how PowerShell and cmd continue a line
    return as_shell if kind_of(as_shell) == "script" else _mend_continuations(repair_yaml(text))


def _mend_continuations(text: str) -> str:
    return re.sub(r"\\[ \t]+$", r"\\", text, flags=re.MULTILINE)


def _without_prose(text: str) -> str:
    """With code fences, what lies outside them becomes comments, and so do a guide's other commands."""
    lines = text.split("\n")
    may_be_indented = not RECIPE_KEY.search(text) and not text.startswith("#!")  # a file's own text may hold fences
    fences = [at for at, line in enumerate(lines) if FENCE.match(line.lstrip() if may_be_indented else line)]
    if len(fences) < 2 or text.startswith("#!"):
        return text
    blocks = [range(start + 1, end) for start, end in zip(fences[::2], [*fences[1::2], len(lines)], strict=False)]
    live = {at for block in blocks for at in block}
    serving = [block for block in blocks if holds_a_server("\n".join(lines[at] for at in block))]
    if serving and not RECIPE_KEY.search(text):
        earlier = {at for at in live if at < serving[0].start}
        live = {*serving[0], *(at for at in earlier if _PREPARES.fullmatch(lines[at]))}
    for at, line in enumerate(lines):
        if at in fences:
            lines[at] = ""
        elif at not in live and line.strip() and not line.startswith("#"):
            lines[at] = f"# {line}"
    return "\n".join(lines)


def _without_prompts(text: str) -> str:
    if all(line.startswith(">") for line in text.split("\n") if line.strip()):  # a quoted post
        text = re.sub(r"(?m)^> ?", "", text)
    text, prompts = _PROMPT.subn("", text)
    return re.sub(r"(?<=\\\n)> ", "  ", text) if prompts else text


def _without_ssh(text: str) -> str:
    """`ssh spark 'docker run ...'` as the Spark's shell gets it."""
    wrapper = _SSH.search(text)
    if wrapper is None:
        return text
    try:
        word = next(commands(text, wrapper.end())).words[0]
    except ShellError:
        return text
    written = text[word.start : word.end]
    is_double_quoted = re.fullmatch(r'"(?:\\.|[^"\\])*"', written, re.DOTALL)
    inner = re.sub(r'\\(["$`\\])', r"\1", written[1:-1]) if is_double_quoted else word.text
    return text[: wrapper.start()] + inner + text[word.end :]


def with_line_ends(text: str, original: str) -> str:
    """`text` with the line ends of `original`. A new line gets the commoner kind."""
    if "\r\n" not in original:
        return text
    old = re.findall(r"([^\r\n]*)(\r?\n)", original)
    usual = "\r\n" if original.count("\r\n") * 2 >= len(old) else "\n"
    *lines, last = text.split("\n")
    ends = [usual] * len(lines)
    if any(end != usual for _, end in old):
        for was, now, size in SequenceMatcher(None, [line for line, _ in old], lines).get_matching_blocks():
            ends[now : now + size] = [end for _, end in old[was : was + size]]
    return "".join(line + end for line, end in zip(lines, ends, strict=True)) + last
