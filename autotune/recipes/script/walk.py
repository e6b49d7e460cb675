"""Follow a script, run with no arguments, to each command that may start a server.

This is no interpreter. A branch is taken only where known text decides it. Elsewhere every path is followed, and a
variable on which the paths disagree is uncertain from there on.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import takewhile

from autotune.recipes.read.companions import Companions
from autotune.recipes.read.server import only_names
from autotune.recipes.script import assignments, conditions
from autotune.recipes.script.expansion import Expander, changes_a_number
from autotune.recipes.script.starts import Start, may_start, mentions_server
from autotune.recipes.script.structure import Branch, Case, Function, Group, Loop, Node, Not, Simple, parse
from autotune.recipes.script.variables import ARGUMENTS, STEPS, UNCERTAIN, Held, Scope, joined, literal, unescaped
from autotune.recipes.text.shell import ShellError, Word

Status = bool | None  # of a command: None where only running it would tell

_ACTIVATES = re.compile(r"(.*/)?(activate|conda\.sh|setvars\.sh)")  # these set PATH and the like, not the script's own
_PROFILE = re.compile(r"(.*/)?(\.?\w*profile|\.?(ba|z)shrc)")
_EXPORTS_A_FILE = re.compile(r"""export "?\$\((?:cat|grep -v '\^#') ([^\s|)]+)(?: \| grep -v '\^#')? \| xargs\)"?""")
_LEAVES = {"exit": "exit", "return": "return", "break": "loop", "continue": "loop"}
_MOST_STEPS = 20_000  # commands followed; a script of a thousand lines takes a few thousand
_DEEPEST_CALL = 8
_LOOP_PASSES = 4  # an uncertainty spreads by one assignment in each


class Walk:
    """One pass over a script, which gathers `starts`.

    With `ignores_guards`, a branch that would end the script or choose its action counts as undecided. That reads a
    script which starts nothing unless it is given an argument such as `start`.
    """

    def __init__(self, text: str, expander: Expander, companions: Companions, *, ignores_guards: bool = False) -> None:
        self.starts: list[Start] = []
        self._ending = len(text.rstrip())  # the place of the last `exit` that was reached
        self._unnamed: ShellError | None = None  # why the name of some command is not known
        self._script = self._text = text  # the latter is a sourced file's, while that is followed
        self._expander, self._companions, self._ignores_guards = expander, companions, ignores_guards
        self._functions: dict[str, tuple[str, Node]] = {}
        self._left: dict[str, list[Scope]] = {"exit": [], "return": [], "loop": []}  # paths that have jumped
        self._locals: list[dict[str, tuple[bool, Held]]] = []  # for each call, what its `local` names held before
        self._is_alive, self._undecided, self._steps = True, 0, 0

    def follow(self) -> None:
        for node in parse(self._text):
            self.run(node)

    def why_no_server(self) -> ShellError:
        problem = "the script ends here, and has started no server that autotune knows."
        return self._unnamed or ShellError(problem, self._ending)

    def run(self, node: Node) -> Status:
        if not self._is_alive:
            return None
        match node:
            case Simple():
                return self._simple(node)
            case Group():
                return self._group(node)
            case Not():
                return conditions.negated(self.run(node.body))
            case Branch():
                return self._choice(node)
            case Case():
                return self._case(node)
            case Loop():
                return self._loop(node)
            case Function():
                self._define(node)
                return True

    def _spelled(self, word: Word) -> str:
        return self._text[word.start : word.end]

    def _locate(self, position: int) -> None:
        if self._text is self._script:
            self._expander.position = position

    def _define(self, node: Function) -> None:
        if self._undecided and node.name in self._functions:
            raise ShellError(f"the function {node.name} is defined again under a condition.", self._expander.position)
        self._functions[node.name] = (self._text, node.body)

    def _group(self, node: Group) -> Status:
        outer = self._expander.scope.copy() if node.is_subshell else None
        status: Status = True
        for each in node.body:
            status = self.run(each)
        if outer is not None:
            self._expander.scope, self._is_alive = outer, True
        return None if outer else status

    def _choice(self, node: Branch) -> Status:
        decided = self.run(node.condition)
        if decided is None or self._is_guard(node):
            then = partial(self.run, node.then) if node.then else (lambda: True)
            otherwise = partial(self.run, node.otherwise) if node.otherwise else (lambda: False)
            return self._either([then, otherwise], node.start, "a condition that only running the script would decide")
        side = node.then if decided else node.otherwise
        return self.run(side) if side else decided

    def _case(self, node: Case) -> Status:
        self._locate(node.start)
        subject = self._expander.tested(self._expander.value(self._spelled(node.subject)))
        possible: list[Node] = []
        for patterns, body in node.arms:
            fits = [conditions.matches(subject, self._spelled(each), self._expander) for each in patterns]
            decided = None if self._is_guard(node) else conditions.any_of(fits)
            possible += [] if decided is False else [body]
            if decided:
                break
        else:
            possible.append(Group())
        if len(possible) == 1:
            return self.run(possible[0])
        paths = [partial(self.run, body) for body in possible]
        return self._either(paths, node.start, "a `case` that only running the script would decide")

    def _is_guard(self, node: Branch | Case) -> bool:
        if not self._ignores_guards:
            return False
        words = re.findall(r"[\w./-]+", self._text[node.start : node.end])
        return mentions_server(words) or any(word in ("exit", "return", "docker", *self._functions) for word in words)

    def _loop(self, node: Loop) -> Status:
        self._locate(node.start)
        expander, head = self._expander, [self._spelled(word) for word in node.head]
        if node.condition and self.run(node.condition) is False:
            return True
        items = head[2:] if head[1:2] == ["in"] else ['"$@"']
        if head and head[0].isidentifier() and not any(expander.words(item) for item in items):
            return True

        def once() -> Status:
            for name in re.findall(r"[A-Za-z_]\w*", "".join(head[:1])):
                expander.scope.assign(name, expander.uncertain(name, "a loop"))
            self._catching("loop", lambda: self.run(node.body), node.start, "a loop")
            return self.run(node.condition) if node.condition else None

        for _ in range(_LOOP_PASSES):
            before = expander.scope.copy()
            self._either([once, lambda: None], node.start, "a loop")
            if expander.scope == before:
                return None
        expander.scope.forget_all(expander.uncertain("", "a loop"))
        return None

    def _either(self, paths: Sequence[Callable[[], Status]], position: int, problem: str) -> Status:
        """Follow each path from the same variables, and go on with what those that come through agree on."""
        if not self._is_alive:
            return None
        before, ends, statuses = self._expander.scope, [], set()
        self._undecided += 1
        for path in paths:
            self._expander.scope, self._is_alive = before.copy(), True
            status = path()
            if self._is_alive:
                ends.append(self._expander.scope)
                statuses.add(status)
        self._undecided -= 1
        self._join(ends, position, problem)
        return statuses.pop() if len(statuses) == 1 else None

    def _catching(self, jump: str, path: Callable[[], Status], position: int, problem: str) -> Status:
        """Follow a path at whose end a `return` or a `break` comes out."""
        outer, self._left[jump] = self._left[jump], []
        status = path()
        jumped, self._left[jump] = self._left[jump], outer
        self._join([*jumped, *([self._expander.scope] if self._is_alive else [])], position, problem)
        return None if jumped else status

    def _join(self, ends: Sequence[Scope], position: int, problem: str) -> None:
        self._is_alive = bool(ends)
        self._locate(position)
        if ends:
            self._expander.scope = joined(ends, lambda name: self._expander.uncertain(name, problem))

    def _simple(self, node: Simple) -> Status:
        if not node.words:
            return None
        self._steps += 1
        self._locate(node.words[0].start)
        if self._steps > _MOST_STEPS:
            raise ShellError("the script is too long to follow.", self._expander.position)
        self._follow_substitutions(node)
        prefix = [*takewhile(lambda word: assignments.ASSIGNS.match(self._text, word.start), node.words)]
        words = node.words[len(prefix) :]
        spelled = [self._spelled(word) for word in words]
        if not words:
            for word in prefix:
                assignments.assign(self._text, node, word, self._expander)
            return None if any("$(" in word.text or "`" in word.text for word in prefix) else True
        if spelled[0] in ("[", "[[", "test"):
            found = self._file_test(spelled)
            return conditions.holds(spelled, self._expander) if found is None else found
        if spelled[0] in assignments.DECLARES:
            return self._declare(node, words)
        if spelled[0].startswith("(("):
            self._expander.value(f"${spelled[0]}" if changes_a_number(spelled[0]) else "")
            return conditions.counts_arguments(spelled[0], self._expander)
        if spelled[0] == "getopts" and len(spelled) == 3 and self._expander.value("$#") == "0":
            return False
        if only_names(spelled[0]) and spelled[1:2] != ["-v"] and not re.search(r"\$\{\w+:?=", " ".join(spelled)):
            return True if spelled[0] == "echo" else None
        return self._program(node, prefix, [field for word in spelled for field in self._expander.words(word)])

    def _program(self, node: Simple, prefix: Sequence[Word], words: list[str]) -> Status:
        name = words[0] if words else "true"
        self._unnamed = self._expander.uncertainties.error(" ".join(words[: 1 + (name == "exec")])) or self._unnamed
        if name in self._functions:
            return self._call(node, prefix, words)
        if may_start([unescaped(word) for word in words]):
            self.record(node)
        if name in _LEAVES or (name == "exec" and words[1:]):
            self._left[_LEAVES.get(name, "exit")].append(self._expander.scope.copy())
            self._is_alive, self._ending = False, self._expander.position
        elif name in ("source", ".") and words[1:]:
            self._source(words[1], is_exported=False)
        elif re.fullmatch(r"(conda|mamba|micromamba) activate|module load", " ".join(words[:2])):
            assignments.add_step(" ".join(f'"{word}"' for word in words), self._expander)
        elif name == "eval" and re.search(r"shell(\.bash)? hook", self._spelled(node.words[-1])):
            assignments.add_step(f"eval {self._spelled(node.words[-1])}", self._expander)
        elif name in ("eval", "alias", "builtin"):
            self._expander.scope.forget_all(self._expander.uncertain("", f"what `{name}` does here"))
        elif words:
            assignments.change_variables(words, self._expander)
        return {"true": True, ":": True, "false": False}.get(name)

    def record(self, node: Simple) -> None:
        expander, scope = self._expander, self._expander.scope
        if self._text is not self._script:
            raise ShellError("the server is started in a file that is read in here. Give that file.", expander.position)
        if any(re.fullmatch(r'"?\$\{?[@*]\}?"?', self._spelled(word)) for word in node.words[:2]) and self._locals:
            raise ShellError("the server is started by a function that runs whatever it is given.", expander.position)
        exported = [
            (name, expander.value(f"${name}")) for name in sorted(scope.exported) if scope.held.get(name) is not None
        ]
        steps, folder = scope.held.get(STEPS) or (), scope.held.get("PWD")
        start = Start(
            expander.fill(self._text, node.words),
            node.words[0].start,
            is_conditional=self._undecided > 0,
            env=tuple(exported),
            steps=steps if isinstance(steps, tuple) else (steps,),
            folder=folder if isinstance(folder, str) else None,
            unknown=scope.unknown,
        )
        self.starts.append(start)

    def _follow_substitutions(self, node: Simple) -> None:
        """`ID=$(docker run -d ...)` starts a server too."""
        for part in (part for word in node.words for part in word.expansions):
            spelled = self._text[part.start : part.end]
            if re.match(r"\$\((?!\()", spelled) and re.search(r"\b(docker|podman)\s+(\w+\s+)?(run|create)\b", spelled):
                self.run(Group(tuple(parse(self._text[: part.end - 1], part.start + 2)), is_subshell=True))

    def _declare(self, node: Simple, words: Sequence[Word]) -> Status:
        if exports := _EXPORTS_A_FILE.fullmatch(self._text[words[0].start : words[-1].end]):
            self._source(self._expander.value(exports[1]), is_exported=True)
            return True
        before = dict(self._expander.scope.held)
        names = assignments.declare(self._text, node, words, self._expander)
        is_local = words[0].text in ("local", "declare", "typeset") and not any(
            re.fullmatch(r"-\w*g\w*", word.text) for word in words
        )
        for name in names if is_local and self._locals else ():
            self._locals[-1].setdefault(name, (name in before, before.get(name)))
        return True

    def _call(self, node: Simple, prefix: Sequence[Word], words: list[str]) -> Status:
        expander, position = self._expander, node.words[0].start
        if len(self._locals) >= _DEEPEST_CALL:
            expander.scope.forget_all(expander.uncertain("", "functions that call each other"))
            return None
        names = [ARGUMENTS, *(re.split(r"\W", word.text)[0] for word in prefix)]
        self._locals.append({name: (name in expander.scope.held, expander.scope.held.get(name)) for name in names})
        for word in prefix:
            assignments.assign(self._text, node, word, expander)
        was_exported = set(expander.scope.exported)
        expander.scope.exported |= set(names[1:])
        expander.scope.held[ARGUMENTS] = tuple(words[1:])
        text, body = self._functions[words[0]]
        with self._within(text):
            status = self._catching("return", lambda: self.run(body), position, f"how {words[0]} ends")
        for name, (was_held, value) in self._locals.pop().items():
            expander.scope.held[name] = value
            if not was_held:
                del expander.scope.held[name]
            if name not in was_exported:
                expander.scope.exported.discard(name)
        return status

    @contextmanager
    def _within(self, text: str) -> Iterator[None]:
        outer, self._text = self._text, text
        try:
            yield
        except ShellError as error:
            if text is self._script:
                raise
            raise ShellError(f"in the file that is read in here, {error}", self._expander.position) from None
        finally:
            self._text = outer

    def _path(self, value: str) -> str | None:
        """A file's name as the companions know it: absolute, under `~`, or relative to the script."""
        if not value.startswith(("/", "${")):
            value = f"{self._expander.value('$PWD')}/{value}"
        return literal(re.sub(r"^\$\{HOME\}", "~", value.removeprefix("${PWD}/")))

    def _file_test(self, spelled: Sequence[str]) -> bool | None:
        """`[ -f FILE ]` is decided only for a file that the script reads in."""
        test = re.fullmatch(r"\S+ (! )?-[fer] (\S+)( \]+)?", " ".join(spelled))
        name = test[2].strip('"').removeprefix("./") if test else ""
        if not test or not re.search(rf"""(source|\.|cat|'\^#') +"?(\./)?{re.escape(name)}""", self._text):
            return None
        path = self._path(self._expander.value(test[2]))
        return None if path is None else self._companions.exists(path) != bool(test[1])

    def _needed_lines(self, text: str) -> str:
        """A container gets no variable that is not named again, so a study stores none: it may be a password."""

        def needed(line: re.Match[str]) -> str:
            return line[0] if len(re.findall(rf"\b{line[1]}\b", f"{self._script}\n{text}")) > 1 else ":"

        is_contained = re.search(r"\b(docker|podman)\b.* (run|create)\b", self._script)
        assignment = r"""(?m)^(?:export )?(\w+)=(?:"[^"\n]*"|'[^'\n]*'|[^\s'"(\\])*[ \t]*$"""
        return re.sub(assignment, needed, text) if is_contained else text

    def _source(self, value: str, *, is_exported: bool) -> None:
        expander, path = self._expander, self._path(value)
        if _ACTIVATES.fullmatch(value) or _PROFILE.fullmatch(value):
            assignments.add_step(f'source "{value}"', expander)
            if _ACTIVATES.fullmatch(value):
                return
        text = self._companions.file(path, self._needed_lines) if path and not _PROFILE.fullmatch(value) else None
        if text is None or len(self._locals) >= _DEEPEST_CALL:
            is_missing = path and text is None and not _PROFILE.fullmatch(value)
            name = "a file whose name is not known" if UNCERTAIN.search(value) else unescaped(value)
            problem = f"{name}, which is missing" if is_missing else f"{name}, which is read in here"
            expander.scope.forget_all(expander.uncertain("", problem))
            return
        exports_all, position = expander.scope.exports_all, expander.position
        expander.scope.exports_all |= is_exported
        self._locals.append({})
        with self._within(text):
            self._catching("return", lambda: self.run(Group(tuple(parse(text)))), position, f"how {path} ends")
        self._locals.pop()
        if is_exported:
            expander.scope.exports_all = exports_all
