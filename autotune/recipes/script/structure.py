"""Which of a script's commands depend on which: its branches, loops and functions."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from autotune.recipes.text.shell import Operator, ShellError, Word, tokens

_CLOSERS = ("then", "elif", "else", "fi", "do", "done", "esac", "}", ")", ";;")
_DEEPEST = 40  # far more than people write, and far less than Python's stack


@dataclass(frozen=True)
class Simple:
    """One command, with its assignments and arguments."""

    words: tuple[Word, ...]
    arrays: Mapping[Word, tuple[Word, ...]] = field(default_factory=dict)  # the items after each `NAME=(`


@dataclass(frozen=True)
class Group:
    """Commands in sequence."""

    body: tuple[Node, ...] = ()
    is_subshell: bool = False


@dataclass(frozen=True)
class Not:
    body: Node


@dataclass(frozen=True)
class Branch:
    """An `if`, `&&` or `||`. Where a side is None, the condition's own status stands."""

    condition: Node
    then: Node | None
    otherwise: Node | None
    start: int
    end: int


@dataclass(frozen=True)
class Case:
    subject: Word
    arms: tuple[tuple[tuple[Word, ...], Node], ...]  # patterns, and what they select
    start: int
    end: int


@dataclass(frozen=True)
class Loop:
    condition: Node | None  # None in a `for`
    head: tuple[Word, ...]  # of a `for`: NAME in WORD...
    body: Node
    start: int


@dataclass(frozen=True)
class Function:
    name: str
    body: Node


Node = Simple | Group | Not | Branch | Case | Loop | Function


def parse(text: str, position: int = 0) -> Iterator[Node]:
    """The statements from `position` on. Lazy, so prose after the last one wanted does no harm."""
    parser = _Parser(text, position)
    yield from parser.statements()
    if parser.next:
        raise parser.unexpected()


class _Parser:
    def __init__(self, text: str, position: int) -> None:
        self._text, self._tokens = text, tokens(text, position)
        self._ahead: list[Word | Operator | None] = []
        self._end = position  # of the last token taken
        self._depth = 0

    @property
    def _token(self) -> Word | Operator | None:
        if not self._ahead:
            self._ahead.append(next(self._tokens, None))
        return self._ahead[0]

    @property
    def next(self) -> str:
        """The next token as it is spelled, so that a quoted keyword is none."""
        return self._text[self._token.start : self._token.end] if self._token else ""

    @property
    def _start(self) -> int:
        return self._token.start if self._token else len(self._text.rstrip())

    def unexpected(self) -> ShellError:
        found = f"`{self.next.strip()[:20]}`" if self.next.strip() else "the end of the command"
        return ShellError(f"{found} is not understood at this place.", self._start)

    def _takes(self, *spellings: str) -> bool:
        if self._token is None or self.next not in spellings:
            return False
        self._end = self._token.end
        self._ahead.clear()
        return True

    def _expect(self, spelling: str) -> None:
        if not self._takes(spelling):
            raise self.unexpected()

    def _skip(self, *spellings: str) -> None:
        while self._takes(*spellings):
            pass

    def _word(self) -> Word:
        word = self._token
        if not isinstance(word, Word):
            raise self.unexpected()
        self._takes(self.next)
        return word

    def _words(self) -> tuple[Word, ...]:
        words = []
        while isinstance(self._token, Word):
            words.append(self._word())
        return tuple(words)

    def statements(self) -> Iterator[Node]:
        self._skip("\n")
        while self.next and self.next not in _CLOSERS:
            node = self._chain()
            yield Group((node,), is_subshell=True) if self._takes("&") else node
            self._skip("\n", ";")

    def _until(self, closer: str | None = None) -> Group:
        body = Group(tuple(self.statements()))
        if closer:
            self._expect(closer)
        return body

    def _chain(self) -> Node:
        start, node = self._start, self._pipeline()
        for _ in range(_DEEPEST):
            operator = self.next
            if not self._takes("&&", "||"):
                break
            self._skip("\n")
            right = self._pipeline()
            then, otherwise = (right, None) if operator == "&&" else (None, right)
            node = Branch(node, then, otherwise, start, self._end)
        return node

    def _pipeline(self) -> Node:
        is_negated = self._takes("!")
        parts = [self._command()]
        while self._takes("|", "|&"):
            self._skip("\n")
            parts.append(self._command())
        node = parts[0] if len(parts) == 1 else Group(tuple(Group((part,), is_subshell=True) for part in parts))
        return Not(node) if is_negated else node

    def _command(self) -> Node:
        self._depth += 1
        if self._depth > _DEEPEST:
            raise ShellError(f"commands are nested more than {_DEEPEST} deep.", self._start)
        node = self._compound() or self._simple()
        self._depth -= 1
        return node

    def _compound(self) -> Node | None:
        start, keyword = self._start, self.next
        if self._takes("if"):
            return self._if(start)
        if self._takes("case"):
            return self._case(start)
        if self._takes("while", "until"):
            condition = self._until("do")
            return Loop(condition if keyword == "while" else Not(condition), (), self._until("done"), start)
        if self._takes("for", "select"):
            head = self._words()
            self._skip("\n", ";")
            self._expect("do")
            return Loop(None, head, self._until("done"), start)
        if self._takes("{"):
            return self._until("}")
        if self._takes("("):
            return Group(self._until(")").body, is_subshell=True)
        if self._takes("function"):
            return self._function(self._word())
        return None

    def _if(self, start: int) -> Branch:
        condition, then = self._until("then"), self._until()
        following = self._start
        otherwise: Node
        if self._takes("elif"):
            otherwise = self._if(following)
        else:
            self._takes("else")
            otherwise = self._until("fi")
        return Branch(condition, then, otherwise, start, self._end)

    def _case(self, start: int) -> Case:
        subject = self._word()
        self._skip("\n")
        self._expect("in")
        self._skip("\n")
        arms = []
        while not self._takes("esac"):
            self._takes("(")
            patterns = [self._word()]
            while self._takes("|"):
                patterns.append(self._word())
            self._expect(")")
            body = self._until()
            if self.next != "esac":
                self._expect(";;")
            self._skip("\n")
            arms.append((tuple(patterns), body))
        return Case(subject, tuple(arms), start, self._end)

    def _function(self, name: Word) -> Function:
        if self._takes("("):
            self._expect(")")
        self._skip("\n")
        return Function(name.text, self._command())

    def _simple(self) -> Node:
        words: list[Word] = []
        arrays = {}
        while isinstance(self._token, Word):
            word = self._word()
            words.append(word)
            if self.next == "(" and re.fullmatch(r"\w+\+?=", word.text):
                arrays[word] = self._array()
            elif self.next == "(" and len(words) == 1:
                return self._function(word)
        if self.next == "(" or (not words and self.next not in ("\n", ";", "")):  # a redirection may stand alone
            raise self.unexpected()
        return Simple(tuple(words), arrays)

    def _array(self) -> tuple[Word, ...]:
        self._expect("(")
        items = self._words()
        while self._takes("\n"):
            items += self._words()
        self._expect(")")
        return items
