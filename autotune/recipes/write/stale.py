"""Find where a recipe's name or description still states a value that its export has changed."""

from __future__ import annotations

import re
from collections.abc import Iterator

import yaml

from autotune.launch import Launch
from autotune.recipes.read.server import is_flag
from autotune.recipes.write.word_edits import groups

_SAYS_NOTHING = {"true", "false", "auto", "on", "off", "none", "method", "model"}
# The words that make a number a token count, and those that make it a length.
_COUNT = (
    r"(?:\bk|\bn|mtp|dflash|dspark|eagle3?|ngram|draft|spec\w*|depth|tokens?)[ =:_-]{{0,2}}{0}|{0}[ -](?:\w+ )?tokens?"
)
_TOKEN_FLAGS = re.compile(r"speculative.tokens|draft.(tokens|max|n.max)|num.steps")


def stale_words(text: str, old: Launch, new: Launch) -> Iterator[str]:
    data = yaml.safe_load(text)
    metadata = data["metadata"] if isinstance(data.get("metadata"), dict) else {}
    fields = {key: data.get(key) for key in ("name", "description")} | {
        "metadata.description": metadata.get("description")
    }
    was, now = _settings(old), _settings(new)
    changed = {name: value for name, value in was.items() if now.get(name) != value}
    for key, words in fields.items():
        # A model's name holds words such as FP8, which are not about a setting.
        prose = (
            re.sub(re.escape(_short(new.model)), " ", str(words or ""), flags=re.IGNORECASE)
            if new.model
            else str(words)
        )
        found = [stated for name, value in changed.items() if (stated := _stated(name, value, prose, new))]
        if found:
            said = ", ".join(repr(each) for each in dict.fromkeys(found))
            yield f"The recipe's `{key}` still says {said}, which this export changed. Reword it."


def _short(model: str | None) -> str:
    return (model or "").rpartition("/")[2]


def _settings(launch: Launch) -> dict[str, str]:
    """Each flag's value, and each value within a JSON flag, by name."""
    settings = {"model": _short(launch.model)}
    for group in groups(launch.argv):
        flag, *values = [*launch.argv[group.start].split("=", 1), *launch.argv[group.start + 1 : group.stop]]
        if is_flag(flag):
            value = " ".join(values)
            inner = re.findall(r'"(\w+)":\s*"?([\w./-]+)', value)
            settings |= {f"{flag}.{key}": _short(each) for key, each in inner} if inner else {flag: _short(value)}
    return settings


def _stated(name: str, value: str, prose: str, new: Launch) -> str | None:
    """The words of `prose` that state this value of a setting."""
    subject = "[ _-]?".join(re.findall(r"[a-z]+", re.sub(r"^--(enable.)?", "", name)))
    if not value:
        pattern = subject.replace("caching", "cach(?:e|ing)")
    elif value.isdecimal() and _TOKEN_FLAGS.search(name):
        pattern = _COUNT.format(value)
    elif value.isdecimal() and int(value) >= 1000:
        pattern = rf"{value}|(?:{int(value) // 1024}|{int(value) // 1000}) ?k"
    elif re.fullmatch(r"[\d.]+", value):
        pattern = rf"{subject}[ =:]*{re.escape(value)}" + (f"|{re.escape(value)}" if "." in value else "")
    elif value.lower() in _SAYS_NOTHING:
        return None
    elif value.lower() in _short(new.model).lower():  # FP8 may be about the weights, so it counts only beside `kv`
        pattern = rf"{re.escape(value)}[ _-]kv|kv(?:[ _-]cache)?[ =:_-]+{re.escape(value)}"
    else:
        pattern = re.escape(value)
    after = r"(?![a-z])" if value.isalpha() else r"(?![a-z0-9]|\.\d)"
    found = re.search(rf"(?<![a-z0-9])(?<!\d\.)(?:{pattern}){after}", prose, re.IGNORECASE)
    return found[0] if found else None
