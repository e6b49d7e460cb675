"""Rewrite a recipe's command template so that both launchers render it to given words."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress

from autotune.launch import Launch
from autotune.recipes.read.recipe import Recipe
from autotune.recipes.read.server import flag_name, flag_value, is_flag
from autotune.recipes.read.template import as_eugr, as_sparkrun, free_name
from autotune.recipes.text.shell import ShellError, Word, commands, hides_secret, quote
from autotune.recipes.text.spans import Edit
from autotune.recipes.write.word_edits import laid_out, removal, runs, separator, word_edits
from autotune.secrets import REFERENCE, is_secret_name

# sparkrun downloads a drafter only when one of these defaults names it.
FETCHED = ("speculative_config", "speculative_draft_model_path")
_SHELL_SAFE = re.compile(r"[\w@%+=:,./-]+", re.ASCII)


def hub_drafter(name: str, value: str) -> str | None:
    """The hub id that this value of a FETCHED default names."""
    drafter: object = value
    if name == FETCHED[0]:
        drafter = None
        with suppress(ValueError, AttributeError):
            drafter = json.loads(value).get("model")
    return drafter if isinstance(drafter, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", drafter) else None


class CommandWriter:
    """After `template()`, `defaults` holds the values that the recipe must gain or change."""

    def __init__(self, recipe: Recipe, launch: Launch, *, for_eugr: bool) -> None:
        self._recipe, self._launch, self._for_eugr = recipe, launch, for_eugr
        self._escapes = "{{" in recipe.template
        self._own = {str(name): value for name, value in (recipe.data.get("defaults") or {}).items()}
        self.defaults: dict[str, object] = {}

    def template(self, prefix: Mapping[str, str], unset: set[str], *, anew: bool) -> str:
        """`prefix` is set as NAME=value before the program; the command's own assignments of `unset` go."""
        server, filled, argv = self._recipe.server, self._recipe.filled, self._launch.argv
        assigned = "".join(f"{name}={self._literal(value, name.lower())} " for name, value in prefix.items())
        if anew or server.is_wrapped:
            kept = {name: value for name, value in server.env.items() if name not in unset}
            assigned = "".join(f"{n}={self._literal(value, n.lower())} " for n, value in kept.items()) + assigned
            words = laid_out(argv, lambda at: self._spell(at, None))
            head = self._launch.shell_before
            head, wrapper = (head[:-5], "exec ") if head.endswith("exec ") else (head, "")
            return f"{self._escape(head)}{assigned}{wrapper}{words}{self._escape(self._launch.shell_after)}\n"
        text, words_now = filled.text, server.words
        gap = separator(text, words_now)
        edits = word_edits(text, words_now, argv, self._spell, after=words_now[0].end, gap=gap, is_stale=self._is_stale)
        found = list(commands(text))
        for command in found:
            gone = [w for w in command.words if w in server.assignments and w.text.partition("=")[0] in unset]
            if gone and command.words[0].text == "export" and len(gone) == len(command.words) - 1:
                edits.append(Edit(command.words[0].start, len(text) - len(text[command.end :].lstrip()), ""))
            else:
                edits += [removal(text, run) for run in runs(command.words, gone)]
            if assigned and words_now[0] in command.words:
                start = next(word.start for word in command.words if word not in gone)
                edits.append(Edit(start, start, assigned))
        others = [word for command in found for word in command.words if word not in words_now]
        edits += self._secret_edits(others, edits)
        return _without_braces_on_secrets(filled.edit(edits, self._escape)).lstrip()

    def _secret_edits(self, words: list[Word], made: list[Edit]) -> list[Edit]:
        edits = []
        for word in words:
            if hides_secret(word) and not any(edit.start <= word.start < edit.end for edit in made):
                head = re.findall(r"^\w+=|^", word.text)[0]
                edits.append(Edit(word.start, word.end, head + self._literal(word.text[len(head) :], "text")))
        return edits

    def _escape(self, text: str) -> str:
        return text.replace("{", "{{").replace("}", "}}") if self._escapes or self._for_eugr else text

    def _is_stale(self, word: Word) -> bool:
        """Whether a launcher would render this word otherwise than autotune does, or miss its drafter."""
        pieces = [piece for _, _, piece in self._recipe.filled.within(word.start, word.end)]
        source = _without_braces_on_secrets("".join(piece.source for piece in pieces))
        name, value = self._flag_and_value(self._recipe.server.argv, self._recipe.server.words.index(word))
        if hides_secret(word) or (name in FETCHED and hub_drafter(name, value) and self._own.get(name) != value):
            return True
        if "{" not in source and "}" not in source:
            return False
        renderings = [as_sparkrun(source, self._recipe.defaults, escapes=self._escapes)]
        if self._for_eugr:
            renderings.append(as_eugr(source, self._own) or "")
        try:
            lexed = [[each for command in commands(text) for each in command.words] for text in renderings]
        except ShellError:
            return True
        return not all((word.text, word.is_live) in [(each.text, each.is_live) for each in words] for words in lexed)

    @staticmethod
    def _flag_and_value(argv: tuple[str, ...], at: int) -> tuple[str, str]:
        """The name that a default for this word would have, and the value that it would hold."""
        word = argv[at]
        flag, value = word.split("=", 1) if is_flag(word) and "=" in word else (argv[at - 1], word)
        flag = {"-sc": "--speculative-config", "--speculative-draft-model": f"--{FETCHED[1]}"}.get(flag, flag)
        return re.sub(r"\W+", "_", flag_name(flag).lstrip("-")) if is_flag(flag) else "argument", value

    def _spell(self, at: int, old: Word | None) -> str:
        word = self._launch.argv[at]
        name, value = self._flag_and_value(self._launch.argv, at)
        if word in self._launch.shell_words:
            return self._escape(_without_braces_on_secrets(self._launch.shell_words[word]))
        head = quote(word.removesuffix(value)) if value != word else ""
        if name in FETCHED and hub_drafter(name, value) and _is_inert(value):
            self.defaults[name] = value
            return f"{head}'{{{name}}}'" if name == FETCHED[0] else f"{head}{{{name}}}"
        if old and (through := self._through_placeholder(old, word)):
            return through
        # A drafter's path must stay out of the defaults that sparkrun downloads from.
        is_path = name in FETCHED and re.search(r'(^|"model":\s*")[/~.]', value)
        return head + self._literal(value, f"local_{name}" if is_path else name)

    def _through_placeholder(self, old: Word, word: str) -> str | None:
        """The old spelling, if a change to the default of its one placeholder gives `word`."""
        placed = self._recipe.filled.within(old.start, old.end)
        named = [(low, high, piece) for low, high, piece in placed if piece.name]
        if len(named) != 1 or named[0][0] < old.start or named[0][1] > old.end or old.is_live:
            return None
        low, high, piece = named[0]
        name, text = str(piece.name), self._recipe.filled.text
        before, after = text[old.start : low], text[high : old.end]
        is_quoted = before.startswith("'") and after.endswith("'") and (before + after).count("'") == 2
        if is_quoted:
            before, after = before[1:], after[:-1]
        value = word[len(before) : len(word) - len(after)]
        fits = (
            _is_inert(value) if is_quoted else _SHELL_SAFE.fullmatch(word) and not text[old.end : old.end + 1].strip()
        )
        if word != before + value + after or not value or not fits or not self._is_ours_alone(name):
            return None
        source = "".join(each.source for _, _, each in placed)
        if as_sparkrun(source, {name: value}, escapes=self._escapes).strip("'") != word:
            return None
        self.defaults[name] = typed(value)
        return source

    def _is_ours_alone(self, name: str) -> bool:
        """Whether changing this default changes one word and nothing else."""
        recipe = self._recipe
        elsewhere = str({**recipe.data, recipe.command_key: None, "defaults": list(self._own.values())})
        in_use = re.search(rf"[{{.]{re.escape(name)}[}}!:]", elsewhere) or repr(name) in str(
            recipe.data.get("overrides")
        )
        return name in self._own and recipe.template.count(f"{{{name}}}") == 1 and not in_use

    def _literal(self, value: str, name: str) -> str:
        """`value` as text. Braces go into a default: the only spelling that every launcher renders alike."""
        spelled = quote(value)
        if not re.search(r"[{}]|[^ -~\xa1-\u1fff]|executor-backend", spelled):
            return spelled
        inner = spelled[1:-1] if spelled[0] == spelled[-1] == "'" else f"'{spelled}'"
        is_spare = name in self._own and f"{{{name}}}" not in self._recipe.source.text + self._recipe.template
        if name in self.defaults or not (is_spare and name in FETCHED):
            name = free_name(re.sub(r"^(?=\d)", "_", name), {*self._recipe.defaults, *self.defaults})
        # Two quotes, which the shell drops, keep sparkrun from seeing a placeholder, an escape or a continued line.
        self.defaults[name] = re.sub(r"\{(?=\{|[\w.-]+[}!:])|\\(?=[ \t]+(\n|$))", r"\g<0>''", inner)
        return f"'{{{name}}}'"

    def fetched(self) -> dict[str, object]:
        """A default that only makes sparkrun download a drafter which the command names by a dotted flag."""
        drafter = flag_value(self._launch.argv, ("--speculative-config.model", "-sc.model"))
        config = json.dumps({"model": drafter})
        return {FETCHED[0]: config} if hub_drafter(FETCHED[0], config) else {}


def _is_inert(value: str) -> bool:
    """Whether `value`, as a default used between single quotes, reaches the server unchanged."""
    return value.isascii() and value.isprintable() and not re.search(r"'|\{\{|\{[\w.-]+[}!:]|\\\s*$", value)


def _without_braces_on_secrets(template: str) -> str:
    """`$NAME` passes through `str.format`, where `${NAME}` does not."""

    def bare(match: re.Match[str]) -> str:
        ending = '""' if re.match(r"\w", template[match.end() :]) else ""
        return f"${match[1]}{ending}" if is_secret_name(match[1]) else match[0]

    return REFERENCE.sub(bare, template)


def formats_under_eugr(recipe: Recipe) -> bool:
    """Whether one `str.format` renders the recipe, once the user's values are among its defaults."""
    own = {str(name): value for name, value in (recipe.data.get("defaults") or {}).items()}
    template = _without_braces_on_secrets(recipe.template)
    return recipe.command_key == "command" and as_eugr(template, own | recipe.supplied) is not None


def typed(text: str) -> object:
    """A number where YAML would give the same text back, so that `4` is not written as '4'."""
    return json.loads(text) if re.fullmatch(r"-?[1-9]\d{0,14}|0|\d\.\d{0,3}[1-9]", text) else text
