"""Take literal secrets out of a recipe's text, and leave `${NAME}` in their place."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import yaml

from autotune.recipes.text.spans import Edit, apply
from autotune.recipes.text.yaml_edit import Node, tree
from autotune.secrets import TOKEN_SHAPE, is_secret_name

_VALUE = r"""(?P<value>"(?:\\.|[^"\\\n])*"|'[^'\n]*'|\\"[^"\\\n]*\\"|<[\w -]+>|(?:\\\S|[^\s'"`;&|()<>\\])+)"""
# After `${`, a colon or an equals sign is the shell's operator, as in `${HF_TOKEN:+...}`.
_NAME = r"(?<![\w.-])(?<!\$\{)(?P<name>[\w.-]{1,80})"
_ASSIGNED = re.compile(rf"{_NAME}=(?={_VALUE})")
_SETTING = re.compile(rf"(?m)^[ \t]*{_NAME}(?:[ \t]+=[ \t]*|=[ \t]+)(?={_VALUE})")  # as in an INI file
_FLAG = re.compile(rf"(?<![\w-])(?P<name>--[\w-]{{3,80}})(?:[ \t]|\\?\n)+(?={_VALUE})")
_KEYED = re.compile(rf"""{_NAME}\\?["']?:[ \t]*(?={_VALUE})""")
_FALLBACK = re.compile(r"\$\{(?P<name>\w+):?[-=](?P<value>[^{}$\s]+)\}")
_NAMED_BY_PLACE = (
    ("URL_PASSWORD", re.compile(r"://[^/\s:@]*:(?P<value>[^\s/$'\"{]+)@")),
    ("BEARER_TOKEN", re.compile(r"\bBearer +(?P<value>(?=[\w.~+/=-]*\d)[\w.~+/=-]{6,})")),
)
# A tokenizer's tokens, a compiler's passes and rates per token are not secrets.
_HARMLESS_NAME = re.compile(
    r"(^|_)(PER|EOS|BOS|PAD|UNK|SEP|MASK|STOP|START|END|FIRST|NEXT|LAST|IMAGE|VIDEO|AUDIO|SPECIAL|THINK)_TOKEN$"
    r"|(FUSION|FUSE|GRAD|FORWARD|FIRST|SECOND|SINGLE|ONE|TWO|MULTI)_PASS$|^PASS$"
)
# A lone quote is the shell's own, in `'{"key":"'"$KEY"'"}'`, and YAML doubles it.
_HARMLESS_VALUE = re.compile(
    r"\d{1,3}|true|false|yes|no|on|off|null|none|~|''?|[|>][-+]?|(-|\{|\$[{(A-Z_]|\$\d$|\$\$\{|<[|/]).*|", re.I
)
_SHORTEST_ELSEWHERE = 6
_SEARCHES = re.compile(r"\b(sed|[gm]?awk|[efz]?grep|rg|perl|cut)\b")
# What follows a secret's name in a pattern that looks it up.
_REST_OF_A_PATTERN = re.compile(
    r"""["'](\s|[)|;]|$)"""  # the closing quote
    r"""|["']?(\.[*+]|\\[K(SsWw\d]|\(|\[[\^:\w]|\*)"""  # a regular expression for the value
    r"|[/#@,%](?![\w+/=-]{12})"  # the closing delimiter
)


def secret_variable(name: str) -> str | None:
    """The variable that stands for the secret which a key or flag of this name holds, if it holds one."""
    variable = re.sub(r"\W|(?<=[a-z])(?=[A-Z])", "_", name.lstrip("-")).upper()
    return variable if is_secret_name(variable) and not _HARMLESS_NAME.search(variable) else None


def _looks_random(value: str) -> bool:
    return len(value) >= 8 and bool(re.search(r"\d", value) and re.search("[A-Za-z]", value))


@dataclass
class SecretRemover:
    """Puts references in place of secrets. `values` gathers the secrets, over a recipe and the files that it uses."""

    values: dict[str, str] = field(default_factory=dict)
    everywhere: bool = True  # False keeps a plain word such as "postgres" where it is not given as a secret
    _carriers: dict[str, str] = field(default_factory=dict)  # `key` in `--api-key {key}`, and its variable

    def remove(self, text: str, *, is_yaml: bool) -> str:
        """`text` without its secrets. If `is_yaml`, it must be well formed, and stays so."""
        for match in (match for pattern in (_ASSIGNED, _FLAG, _KEYED) for match in pattern.finditer(text)):
            carrier = re.fullmatch(
                r"""["']?(?:\$?\{(?:config\.)?(\w+)(?::?[-?][^{}]*)?\}|\$(\w+))["']?""", match["value"]
            )
            if carrier and (variable := secret_variable(match["name"])):
                self._carriers[carrier[1] or carrier[2]] = variable
        if not is_yaml:
            return self._from_text(text)
        text = apply(text, self._under_keys(text))
        # A reference has braces, which end an unquoted value inside [...] or {...}.
        bare = (child for node in tree(text).walk() if node.is_flow for child in node.children if _is_plain(child))
        changed = [node for node in bare if self._from_text(node.event.value) != node.event.value]
        return self._from_text(apply(text, [Edit(n.start, n.end, f"'{text[n.start : n.end]}'") for n in changed]))

    def value_of(self, name: str, value: str) -> str:
        """A variable's value, without its secrets."""
        variable = self._secret_of(name)
        if variable and not _HARMLESS_VALUE.fullmatch(value):
            return self._reference(variable, value)
        return self._from_text(value)

    def literal_value_of(self, name: str, value: str) -> str:
        """Return a value that a process really has, in which no character is shell, without its secrets."""
        variable = self._secret_of(name)
        if variable and not _HARMLESS_VALUE.fullmatch(re.sub(r"\W", "x", value)):
            return self._reference(variable, value)
        return self._from_text(value)

    def words(self, words: Sequence[str]) -> tuple[str, ...]:
        """Return the words of a command that no shell reads, without their secrets."""
        cleaned, flag = [], ""
        for before, word in pairwise(("", *words)):
            name, equals, value = word.partition("=")
            if re.fullmatch(r"--?[A-Za-z][\w.-]*", name):
                cleaned.append(name + equals + self.literal_value_of(name, value))
                flag = "" if equals else name
            else:
                is_another_key = _looks_random(word) and "/" not in word  # vLLM's --api-key takes several
                cleaned.append(self.literal_value_of(flag if before == flag or is_another_key else "", word))
        return tuple(cleaned)

    def _secret_of(self, name: str) -> str | None:
        return secret_variable(name) or self._carriers.get(name)

    def _reference(self, variable: str, value: str) -> str:
        if re.fullmatch(r"<[\w -]+>", value):  # "<your token>" asks for the user's own
            return f"${{{variable}}}"
        known = next((name for name, held in self.values.items() if held == value), None)
        if known is None:
            known = f"RECIPE_{len(self.values) + 1}_{variable}" if variable in self.values else variable
            self.values[known] = value
        return f"${{{known}}}"

    def _under_keys(self, text: str) -> list[Edit]:
        root = tree(text)
        anchors = {node.event.anchor: node for node in root.walk() if isinstance(node.event, yaml.ScalarEvent)}
        edits = {}
        for parent in root.walk():
            for name, node in _named_values(parent):
                node = anchors.get(node.event.anchor, node) if isinstance(node.event, yaml.AliasEvent) else node
                value, variable = str(getattr(node.event, "value", "")).strip(), self._secret_of(name)
                if variable and not _HARMLESS_VALUE.fullmatch(value):
                    anchor = f"&{node.event.anchor} " if node.event.anchor else ""
                    spelled = f'{anchor}"{self._reference(variable, value)}"'
                    edits[node.start] = Edit(node.start, node.end, spelled)
        return list(edits.values())

    def _from_text(self, text: str) -> str:
        text = _FALLBACK.sub(self._fallback, text)
        for pattern in (_ASSIGNED, _SETTING, _FLAG, _KEYED):
            text = apply(text, [edit for match in pattern.finditer(text) for edit in self._named(match)])
        for variable, pattern in _NAMED_BY_PLACE:
            found = pattern.finditer(text)
            text = apply(text, [Edit(*m.span("value"), self._reference(variable, m["value"])) for m in found])
        text = TOKEN_SHAPE.sub(self._shaped, text)
        for name, value in self.values.items():
            if len(value) >= _SHORTEST_ELSEWHERE and (self.everywhere or _looks_random(value)):
                edge = r"[A-Za-z0-9]" if _looks_random(value) else r"[\w/{}-]"
                text = re.sub(rf"(?<!{edge}){re.escape(value)}(?!{edge})", f"${{{name}}}", text)
        return text

    def _fallback(self, match: re.Match[str]) -> str:
        variable = self._secret_of(match["name"])
        if variable is None:
            return match[0]
        value = match["value"].strip("\"'")
        # Two variables may share a default, and each still be set by its own name.
        if variable == match["name"] and not value.startswith("<") and self.values.setdefault(variable, value) == value:
            return f"${{{variable}}}"
        return self._reference(variable, value)

    def _shaped(self, match: re.Match[str]) -> str:
        return self._reference({"hf": "HF_TOKEN", "gh": "GITHUB_TOKEN"}.get(match[0][:2], "API_KEY"), match[0])

    def _named(self, match: re.Match[str]) -> list[Edit]:
        variable = self._secret_of(match["name"])
        if variable is None or _is_looked_up(match):
            return []
        text, (start, end) = match.string, match.span("value")
        quote = len(re.findall(r"""^\\"|^["']|^""", match["value"])[0])
        start, end = start + quote, end - quote
        if not quote:
            end = start + len(text[start:end].rstrip(",]}") if "{" not in text[start:end] else text[start:end])
        value = text[start:end] if match["value"][0] == "'" else re.sub(r"\\(\W)", r"\1", text[start:end])
        if _HARMLESS_VALUE.fullmatch(value) or not _is_meant(match, value, bool(quote)):
            return []
        edits = [Edit(start, end, self._reference(variable, value))]
        # vLLM's --api-key takes several.
        while match.re is _FLAG and (more := re.compile(r"""["']? +["']?(\w[\w.-]*)(?=["'\s]|$)""").match(text, end)):
            if not _looks_random(more[1]):
                break
            end = more.end()
            edits.append(Edit(more.start(1), end, self._reference(variable, more[1])))
        return edits


def without_secrets(script: str) -> tuple[str, dict[str, str]]:
    """Shell text with `${NAME}` in place of each literal secret, and those secrets by name."""
    remover = SecretRemover()
    return remover.remove(script, is_yaml=False), remover.values


def _is_looked_up(match: re.Match[str]) -> bool:
    """Return whether the name stands in a pattern of sed, grep or the like, which finds the secret in another file."""
    text = match.string
    before = text[: match.start()].replace("\\\n", " ").rpartition("\n")[2]
    return bool(_SEARCHES.search(before) and _REST_OF_A_PATTERN.match(text, match.start("value")))


def _is_meant(match: re.Match[str], value: str, is_quoted: bool) -> bool:
    """Whether this is a setting, and not a sentence such as "pass --api-key to protect it" or "first token: 80 ms"."""
    text = match.string
    if value.startswith("<") and " " not in value and match.re is _KEYED:
        return False
    if match.re in (_ASSIGNED, _SETTING) or is_quoted or _looks_random(value):
        return True
    ends_there = re.compile(r"""[ \t]*($|[\\;&|#"']|-)""", re.MULTILINE).match(text, match.end("value"))
    if match.re is _KEYED:
        return bool(ends_there) and "_" in match["name"] and value not in ("required", "optional")
    in_comment = "#" in text[text.rfind("\n", 0, match.start()) + 1 : match.start()]
    return bool(ends_there) or (not in_comment and len(value) > 4)


def _named_values(parent: Node) -> Iterator[tuple[str, Node]]:
    """Values with the names that they go by: their key, their list's key, or the flag before them in a list."""
    for name, (_, node) in parent.entries().items():
        yield name, node
        if isinstance(node.event, yaml.SequenceStartEvent) and re.fullmatch(r"api[-_]?keys?", name, re.IGNORECASE):
            yield from (("API_KEY", item) for item in node.children)
    if isinstance(parent.event, yaml.SequenceStartEvent):
        for before, item in pairwise(parent.children):
            flag = str(getattr(before.event, "value", ""))
            if re.fullmatch(r"--[\w-]+", flag):
                yield flag, item


def _is_plain(node: Node) -> bool:
    return isinstance(node.event, yaml.ScalarEvent) and not node.event.style
