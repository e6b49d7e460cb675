"""A shell script, or a pasted command: `docker run`, `docker create` or the server's own."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from autotune.errors import InputError
from autotune.launch import Flag, Launch
from autotune.recipes.docker_options import use_of
from autotune.recipes.formats.base import RELATIVE_PATH, WAY_IN, Form
from autotune.recipes.read.companions import Companions, variables_in
from autotune.recipes.read.recipe import missing_values
from autotune.recipes.read.server import engine_behind, flag_value, is_flag, model_of
from autotune.recipes.read.start_command import StartCommand, check_implied, check_inner_script, read_start
from autotune.recipes.script.assignments import multiplies
from autotune.recipes.script.expansion import Expander
from autotune.recipes.script.paste import is_paste, pasted_starts
from autotune.recipes.script.starts import DETACHING, Start
from autotune.recipes.script.variables import OF_THE_HOST, UNCERTAIN, unescaped
from autotune.recipes.script.walk import Walk
from autotune.recipes.text.shell import ShellError, for_double_quotes, quote
from autotune.recipes.text.spans import Filled, Piece
from autotune.recipes.write.start_command import start_edits
from autotune.records import Source
from autotune.secrets import REFERENCE, is_secret_name
from autotune.space import Value


def may_be_unknown(flag: str) -> bool:
    """Return whether a trial can start without knowing the value of this option."""
    return use_of(flag) == "owner" or flag == "--hostname"


class Script(Form):
    """Reads the server's command as bash would give it with no arguments, or refuses."""

    def __init__(self, source: Source, supplied: Mapping[str, Value], companions: Companions) -> None:
        super().__init__(source, supplied, companions)
        self._expander = self._new_expander()
        self._why_none = ShellError("it starts no server that autotune knows.", 0)
        with self._locating(source.text):
            self._runs = self._find()
            self.run = self._chosen()
        self._variables = self._env()
        if companions.is_looking:
            self._check_config_file()

    def _check_config_file(self) -> None:
        """An absolute path may be on another host, and is left for the trial to find."""
        config = flag_value(self.run.server.argv, ("--config",)) or ""
        is_beside = self.run.image is None and self.run.start.folder is None and RELATIVE_PATH.fullmatch(config)
        if is_beside and not self.companions.exists(config):
            problem = f"the server's settings are in {config}, which is missing. Put it beside this file."
            raise self._located(ShellError(problem, self.run.start.position), self.source.text)

    def _new_expander(self) -> Expander:
        path = self.source.origin if self.source.folder else ""
        return Expander(path, self.supplied, self.companions)

    def _located(self, error: ShellError, text: str) -> InputError:
        line = text.count("\n", 0, error.position) + 1
        return InputError(f"{self.source.origin}, line {line}: {error} {WAY_IN}")

    @contextmanager
    def _locating(self, text: str) -> Iterator[None]:
        try:
            yield
        except ShellError as error:
            raise self._located(error, text) from None

    def _readings(self) -> Iterator[tuple[list[Start], ShellError | None]]:
        """Ever looser ways to find the commands that may start a server, each with what stopped it."""
        text = self.source.text
        for ignores_guards in (False, True):
            self._expander = self._new_expander()
            walk = Walk(text, self._expander, self.companions, ignores_guards=ignores_guards)
            stop = None
            try:
                walk.follow()
            except ShellError as error:
                stop = error
            self._why_none = walk.why_no_server()
            yield walk.starts, stop
        if is_paste(text):
            self._expander = self._new_expander()
            yield pasted_starts(text, self._expander), None

    def _find(self) -> list[StartCommand]:
        """The commands that start a known server, or else the one that is likeliest to start another."""
        errors: list[InputError] = []
        unknown: list[tuple[list[StartCommand], Expander]] = []
        for starts, stop in self._readings():
            runs = []
            for start in dict.fromkeys(starts):
                try:
                    runs.append(read_start(start))
                except ShellError as error:
                    errors.append(self._located(error, start.filled.text))
            runs = [run for run in runs if engine_behind(run.server.argv) or not _is_a_look_up(run)]
            servers = [run for run in runs if engine_behind(run.server.argv)]
            if servers and not (stop and servers[0].start.is_conditional):
                return servers
            errors += [self._located(stop, self.source.text)] if stop else []
            unknown += [(runs, self._expander)] if runs else []
        if errors or not unknown:
            raise errors[0] if errors else self._why_none
        runs, self._expander = unknown[0]
        likeliest = max(runs, key=lambda run: (_stays_up(run), len(run.arguments)))
        argv = likeliest.server.argv
        if not any(map(is_flag, argv)) and (script := next((word for word in argv[:2] if word.endswith(".sh")), None)):
            problem = f"the server's command is not in this file, but in {script}. Give that file instead."
            raise self._located(ShellError(problem, likeliest.start.position), likeliest.filled.text)
        return [likeliest, *(run for run in runs if run is not likeliest and run.start.is_conditional)]

    def _chosen(self) -> StartCommand:
        if self.service is not None and len(self._runs) > 1:
            named = self._named()
            return named[self.choose(named, named, "server")]
        first = self._runs[0]
        rivals = [run for run in self._runs if _words(run) != _words(first)]
        if first.start.is_conditional and rivals:
            problem = "whether this server is started, or another, only running the script would tell."
            raise ShellError(problem, first.start.position)
        return first

    def _named(self) -> dict[str, StartCommand]:
        """Each server by its container's name, or by its number where no name tells it from the others."""
        names = [run.option("--name") or "" for run in self._runs]
        return {
            name if name and "$" not in name and names.count(name) == 1 else str(number): run
            for number, (name, run) in enumerate(zip(names, self._runs, strict=True), start=1)
        }

    def placeholders(self) -> dict[str, Value]:
        return {**dict.fromkeys(self._missing()), **self._expander.used}

    def others(self) -> object:
        return [_words(run) for run in self._runs if run is not self.run]

    def _missing(self) -> list[str]:
        """Variables with no value. Docker's options may leave them to the host; the server's words may not."""
        run = self.run
        words = [*filter(None, [run.image]), *run.arguments]
        spelled = [run.filled.text[part.start : part.end] for word in words for part in word.expansions]
        names = [match[1] for text in spelled if (match := re.match(r"\$\{?(\w+)(?![\w@])", text))]
        return [name for name in names if not is_secret_name(name) and name not in OF_THE_HOST]

    def _check_certain(self) -> None:
        run = self.run
        if run.image and run.is_lead_implied:
            with self._locating(run.filled.text):
                check_implied(run.image.text, run.lead, run.image.start)
        unused = {word for option in run.options if may_be_unknown(option.name) for word in option.words}
        unused |= {word for option in run.options if option.name == "--env" for word in option.words}
        words = [word for word in (*run.wrappers, *run.words) if word not in unused and word not in run.assignments]
        texts = [*(word.text for word in words), *self._variables.values()]
        if run.image is None:
            # A shell profile that is read in is one of the steps, so it sets for a trial what it sets here.
            has_profile = any(step.startswith("source") and "activate" not in step for step in run.start.steps)
            texts += [*run.start.steps, "" if has_profile else run.start.unknown or ""]
        elif any(value != self._anchored(name, value) for name, value in self._stated_flags()):
            texts.append(run.start.folder or "")
        for text in texts:
            if error := self._expander.uncertainties.error(text):
                raise self._located(error, self.source.text)
        own = [word for option in run.options if option.name != "--user" for word in option.words]
        for word in (*own, *run.arguments):
            if word.expansions and "$(id " in word.text:
                problem = "`$(id ...)` is filled in only for --user. Write the number there."
                raise self._located(ShellError(problem, word.start), run.filled.text)
        for word in words:
            spelled = run.filled.text[word.start : word.end]
            if multiplies(spelled) and (run.image or "{" in spelled.replace("${", "")):
                problem = f"bash would turn {spelled} into other words. Put it in single quotes, or write them out."
                raise self._located(ShellError(problem, word.start), run.filled.text)
        if run.script:
            has_arguments = run.script != run.arguments[-1]
            with self._locating(self.source.text):
                check_inner_script(
                    run.server, self._variables, has_arguments=has_arguments, position=run.start.position
                )

    def _env(self) -> dict[str, str]:
        run = self.run
        exported = {name: unescaped(value) for name, value in run.start.env}
        exported |= dict(word.text.split("=", 1) for word in run.assignments)
        env = exported if run.image is None else dict(self._container_env(exported))
        # However the script comes by a secret, a trial takes it from the environment.
        secrets = {name: f"${{{name}}}" for name in env if is_secret_name(name) and UNCERTAIN.search(env[name])}
        return env | secrets | run.server.env

    def _container_env(self, exported: Mapping[str, str]) -> Iterator[tuple[str, str]]:
        wrappers = [word.text for word in self.run.wrappers]
        is_passed_on = "sudo" not in wrappers or "-E" in wrappers
        for option in self.run.options:
            name, equals, value = str(option.value).partition("=")
            if option.name != "--env":
                continue
            if equals:
                is_filled = option.words[-1].expansions
                yield name, REFERENCE.sub(_unless_unset, value) if is_filled else value
            elif name in exported and is_passed_on:
                yield name, exported[name]
            elif is_secret_name(name) or name in OF_THE_HOST:
                yield name, f"${{{name}}}"
            elif is_passed_on and (inherited := self.run.start.unknown or self.companions.variable(name)):
                yield name, inherited

    def _stated_flags(self) -> list[Flag]:
        return [(option.name, option.value) for option in self.run.options if option.name != "--env"]

    def _anchored(self, flag: str, value: str | None) -> str | None:
        """A path that is relative to the folder to which the script has changed."""
        is_relative = value and (
            (flag == "--volume" and value.startswith(".")) or (flag == "--env-file" and value[0] not in "/~$")
        )
        folder = self.run.start.folder
        return posixpath.join(unescaped(folder), str(value).removeprefix("./")) if is_relative and folder else value

    def launch(self) -> Launch:
        self._check_certain()
        if missing := self._missing():
            line = self.source.text.count("\n", 0, self.run.start.position) + 1
            raise InputError(f"{missing_values(f'{self.source.origin}, line {line}: the command', missing)} {WAY_IN}")
        run, server, env = self.run, self.run.server, self._variables
        before = server.before
        if run.image is None:
            # The host's shell fills in a search path such as `/opt/bin:${PATH}`.
            searched = {name: value for name, value in env.items() if _refers_to_the_host(value)}
            env = {name: value for name, value in env.items() if name not in searched}
            before = self._preparation(searched)
        flags = ((name, self._anchored(name, value)) for name, value in self._stated_flags())
        return Launch(
            engine=engine_behind(run.server.argv) or server.argv[0].rpartition("/")[2],
            style="docker" if run.image else "sparkrun",  # which gives a bare command its GPU, if an image is set
            image=run.image.text if run.image else None,
            argv=server.argv,
            env=env,
            model=model_of(server.argv),
            shell_before=before,
            shell_after=server.after,
            shell_words=server.shell_words,
            implied_words=len(run.lead) if run.is_lead_implied and not run.script else 0,
            docker_flags=tuple((name, value and UNCERTAIN.sub(r"${\1}", value)) for name, value in flags),
            notes=tuple(self._notes()),
            shell_variables=server.variables,
        )

    def _preparation(self, exports: Mapping[str, str]) -> str:
        """The shell before a server on the host: its folder, its virtual environment and wrappers such as `uv run`."""
        run, folder = self.run, self.source.folder
        steps = list(run.start.steps)
        program = run.server.argv[0]
        is_relative = bool(re.match(r"[\w.][^/]*/", program)) or any(map(RELATIVE_PATH.fullmatch, run.server.argv))
        is_relative |= any(re.match(r'(cd|source) "(?![/$])', step) for step in steps)
        if folder and (is_relative or "run" in _words(run)[:3]) and not re.match(r'cd "[/$]', "".join(steps[:1])):
            steps.insert(0, f'cd "{for_double_quotes(folder)}"')
        steps += [f"export {name}={quote(value, every_reference=True)}" for name, value in exports.items()]
        wrappers = "".join(f"{quote(word.text)} " for word in run.wrappers if word not in run.assignments)
        placing = re.sub(rf"(?<!\S){DETACHING.pattern}", "", wrappers)
        prepared = "".join(f"{step} && " for step in steps)
        return prepared + run.server.before + ("exec " + placing if (steps or placing) and not run.script else "")

    def _notes(self) -> Iterator[str]:
        if len(self._runs) > 1 and self.service is None:
            count, others = len(self._runs), ", ".join([*self._named()][1:])
            yield f"The file starts {count} servers, and the first is taken. --service names another: {others}."
        if ambient := [name for name in variables_in(self.companions.kept) if name not in self.supplied]:
            yield f"Taken from your environment, as the file itself would: {', '.join(ambient)}."

    def edited(self, launch: Launch) -> Source:
        edits = start_edits(self.run, self.launch().env, launch)
        if not self.supplied:
            return self.with_text(self.run.filled.edit(edits))
        # Where the user's values changed what a variable gives, it is written out.
        plain = Script(self.source, {}, self.companions).run.filled
        own = {(piece.source, piece.text) for piece in plain.pieces}
        pieces = (p if (p.source, p.text) in own else Piece(p.text, p.text) for p in self.run.filled.pieces)
        return self.with_text(Filled(tuple(pieces)).edit(edits))


def _stays_up(run: StartCommand) -> bool:
    """Return whether a container is started as a service is, and not as a step that prepares for one."""
    is_created = "create" in [word.text for word in run.words[1:3]]
    return is_created or any(option.name in ("--detach", "--publish", "--restart") for option in run.options)


def _is_a_look_up(run: StartCommand) -> bool:
    """Return whether the script waits for the command to end and takes its output, as in `$(docker run ...)`."""
    return run.filled.text[: run.start.position].rstrip().endswith(("$(", "`")) and not _stays_up(run)


def _words(run: StartCommand) -> list[str]:
    return [word.text for word in (*run.wrappers, *run.words)]


def _unless_unset(reference: re.Match[str]) -> str:
    """Any other variable that is still there has no value, so bash gives nothing for it."""
    return reference[0] if is_secret_name(reference[1]) or reference[1] in OF_THE_HOST else ""


def _refers_to_the_host(value: str) -> bool:
    return any(not is_secret_name(name) for name in REFERENCE.findall(value))
