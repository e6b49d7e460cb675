"""What every runtime offers: its flags, variables, image and model as knobs, and the edits that a trial needs."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from autotune.engines.arguments import Arguments, Syntax
from autotune.engines.dialect import Dialect
from autotune.engines.metrics import Counters, read_counters
from autotune.engines.usage import read_usage
from autotune.engines.values import NUMBER, gist, truth, typed, whole, yes_or_no
from autotune.errors import InputError
from autotune.launch import Launch
from autotune.recipes.programs import Program
from autotune.records import Boot, ModelFacts, Usage
from autotune.space import METHOD, NAMED_KNOBS, Settings, Value

ENV = "env."
SPECULATIVE = "speculative."


@dataclass(frozen=True)
class Weights:
    """A checkpoint that a launch loads."""

    name: str  # a hub id, repo:quant or a path
    revision: str | None = None
    is_drafter: bool = False


@dataclass(frozen=True)
class Speculation:
    """How a launch drafts tokens."""

    method: str
    tokens: int | None
    drafter: str | None
    has_draft_model: bool  # whether weights make the drafts, as against a look-up in the text


@dataclass(frozen=True)
class Conflict:
    """Values that are known not to work together: those for which every test holds."""

    tests: Mapping[str, Callable[[Value], bool]]
    reason: str
    way_out: tuple[str, Value] | None = None  # a value of one of these knobs that avoids it
    lossy: bool = False  # it would boot, and buy its speed with wrong tokens
    jointly: Callable[[Settings], bool] | None = None  # a further test of these knobs' values together
    if_stated: str | None = None  # it arises only while this is a knob; else the edit itself steps round it

    def holds(self, values: Settings) -> bool:
        each = all(test(values[knob]) for knob, test in self.tests.items())
        return each and (self.jointly is None or self.jointly(values))


@dataclass(frozen=True)
class Batching:
    """The flags that say how much is computed at once."""

    tokens_flag: str
    tokens: tuple[int, ...]  # worth trying
    sequences_flag: str | None = None
    more_tokens: tuple[int, ...] = ()  # only while the best lies at that edge


def is_named(knob: str) -> bool:
    """Whether each engine translates this knob in its own way."""
    return knob in NAMED_KNOBS or knob.startswith(SPECULATIVE)


class Engine:
    """A runtime of which nothing is known but that it takes flags and speaks OpenAI's protocol."""

    program: ClassVar[Program | None] = None  # how a recipe's command is recognised as this engine's
    help_flag: ClassVar[str | None] = None  # makes it list every flag and exit
    varying_defaults: ClassVar[tuple[str, ...]] = ()  # flags whose default is asked for, since versions differ
    batching: ClassVar[Batching | None] = None
    syntax: ClassVar[Syntax] = Syntax(single=frozenset({"--host", "--port", "--api-key"}), underscores=True)
    health_path: ClassVar[str] = "/v1/models"
    info_paths: ClassVar[tuple[str, ...]] = ("/v1/models",)
    default_port: ClassVar[int] = 8000
    has_named_knobs: ClassVar[bool] = False
    named_flags: ClassVar[Mapping[str, str]] = {}  # flag -> the named knob that writes it
    trial_flags: ClassVar[Settings] = {}
    key_variable: ClassVar[str] = ""
    memory_flag: ClassVar[str] = "--gpu-memory-utilization"

    def __init__(self, name: str) -> None:
        self.name = name
        self.dialect = Dialect(self.syntax, Usage())

    def question(self, launch: Launch) -> tuple[str, ...] | None:
        """The command that makes the launch's program list its flags, without loading any weights."""
        return (*self.arguments(launch).program, self.help_flag) if self.help_flag else None

    def read_answer(self, output: str) -> Usage:
        return read_usage(output, self.varying_defaults)

    def knowing(self, usage: Usage) -> Engine:
        """This engine in the version that gave that answer."""
        engine = copy.copy(self)
        engine.dialect = Dialect(self.syntax, usage)
        return engine

    def refusals(self, launch: Launch) -> Iterator[str]:
        """What the program would refuse in this command, by its own answer."""
        return self.dialect.refusals(self.arguments(launch))

    def arguments(self, launch: Launch) -> Arguments:
        return Arguments(launch, self.syntax)

    def value_of(self, launch: Launch, knob: str, facts: ModelFacts, *, as_switch: bool = False) -> Value:
        """The launch's own value of a knob. An absent flag reads as its default if that is known, or else None."""
        if knob.startswith("-"):
            arguments = self.arguments(launch)
            if arguments.has(knob):
                return arguments.get(knob)
            return arguments.switch(knob) if as_switch else self.syntax.defaults.get(self.subject(knob))
        if knob.startswith(ENV):
            text = launch.env.get(knob.removeprefix(ENV))
            return None if text is None else typed(text)
        if knob == "image":
            return launch.image
        if knob == "model":
            return self._model(self.arguments(launch)) or launch.model
        raise InputError(
            f"autotune does not know how the runtime {self.name!r} spells {knob}. Name the server's own flag or "
            "variable instead, such as `--kv-cache-dtype` or `env.NAME`."
        )

    def tidy(self, launch: Launch, knob: str, value: Value) -> Value:
        """`value` as the knob takes it. YAML reads `on` and `off` as true and false, which not every flag wants."""
        if knob.startswith(ENV) and isinstance(value, bool):
            return typed(yes_or_no(value, launch.env.get(knob.removeprefix(ENV)), ("1", "0")))
        if knob.startswith(("-", SPECULATIVE)) and NUMBER.fullmatch(str(value)) and re.search(r"\.|[eE]-", str(value)):
            return float(str(value))
        return self._tidy_flag(launch, knob, value) if knob.startswith("-") and value is not None else value

    def _tidy_flag(self, launch: Launch, knob: str, value: Value) -> Value:
        flag, on = self.syntax.resolve(knob), truth(value)
        if flag.negated or flag.name in self.syntax.switches:
            if on is None and value != "":
                raise InputError(f"{knob} is a switch, so it takes true or false, not {value!r}.")
            return on is not False
        if on is None:
            return value
        own = self.arguments(launch).get(knob)
        if flag.key or isinstance(own, bool):
            return value if isinstance(value, int) else on
        if flag.name in self.syntax.on_off or (isinstance(value, bool) and own is not None):
            return typed(yes_or_no(on, own, ("on", "off") if flag.name in self.syntax.on_off else ("true", "false")))
        if isinstance(value, bool) and flag.name in self.syntax.single:
            return "true" if on else "false"
        return on if str(value).lower() in ("true", "false") and own is None else value

    def meaning(self, launch: Launch, knob: str, value: Value, facts: ModelFacts) -> Value:
        """One value for all that give the same run."""
        if value is None:
            value = self.syntax.defaults.get(self.syntax.resolve(knob).name)
        value = self.tidy(launch, knob, value)
        if knob.endswith("backend") and isinstance(value, str):
            return value.lower()
        return gist(value) if knob.startswith(("-", SPECULATIVE)) else None if value is None else str(value)

    def apply(self, launch: Launch, settings: Settings, facts: ModelFacts) -> Launch:
        """`launch` with `settings`. A value that it already has, under any name, leaves its words alone."""
        # Named knobs come after the flags that they write and before all others, such as those under a method.
        first = {k: v for k, v in settings.items() if k in ("image", "model") or self.named_knob_of(k)}
        edited = self._apply_each(launch, first, facts)
        if "model" in settings and self.value_of(launch, "model", facts) != settings["model"]:
            facts = ModelFacts()
        edited = self._apply_named(edited, {k: v for k, v in settings.items() if is_named(k)}, facts)
        others = {k: v for k, v in settings.items() if k not in first and not is_named(k)}
        edited = self._apply_each(edited, others, facts)
        if edited != launch:
            edited = self._coupled(launch, edited, set(map(self.subject, settings)), facts)
        return self._respelled(edited, facts)

    def _coupled(self, recipe: Launch, edited: Launch, stated: Collection[str], facts: ModelFacts) -> Launch:
        """`edited` with what its edits need in order to boot. A pair that the recipe itself has is left alone,
        since its owner runs it, and so is a flag among the `stated` knobs."""
        return edited

    def _respelled(self, launch: Launch, facts: ModelFacts) -> Launch:
        """`launch` with the program's own word for each flag or value that it knows by another name."""
        arguments = self.arguments(launch)

        def meaning(flag: str, word: str) -> Value:
            named = self.named_knob_of(flag)
            return self.meaning(launch, METHOD if named == METHOD else flag, word, facts) if named else word

        self.dialect.respell(arguments, meaning)
        return arguments.launch()

    def subject(self, knob: str) -> str:
        """One name for every spelling of a knob."""
        if not knob.startswith("-"):
            return knob
        flag = self.syntax.resolve(knob)
        return f"{flag.name}.{flag.key}" if flag.key else flag.name

    def named_knob_of(self, knob: str) -> str | None:
        """The named knob that writes the same flag."""
        flag = self.syntax.resolve(knob)
        return None if flag.key else self.named_flags.get(flag.name)

    def _apply_named(self, launch: Launch, settings: Settings, facts: ModelFacts) -> Launch:
        return self._apply_each(launch, settings, facts)

    def _apply_each(self, launch: Launch, settings: Settings, facts: ModelFacts) -> Launch:
        for knob, given in settings.items():
            value = self.tidy(launch, knob, given)
            own = self.value_of(launch, knob, facts, as_switch=isinstance(value, bool))
            if self.meaning(launch, knob, own, facts) != self.meaning(launch, knob, value, facts):
                launch = self._write(launch, knob, value, facts)
        return launch

    def _write(self, launch: Launch, knob: str, value: Value, facts: ModelFacts) -> Launch:
        arguments = self.arguments(launch)
        if knob == "image":
            return replace(launch, image=str(value))
        if knob == "model":
            self._set_model(arguments, self._model(arguments) or launch.model, str(value))
            return replace(arguments.launch(), model=str(value), revision=None)
        if not knob.startswith(ENV):
            arguments.set(knob, value)
        elif value is None:
            del arguments.env[knob.removeprefix(ENV)]
        else:
            arguments.env[knob.removeprefix(ENV)] = str(value)
        return arguments.launch()

    def _model(self, arguments: Arguments) -> str | None:
        return arguments.text("--model")

    def _set_model(self, arguments: Arguments, old: str | None, new: str) -> None:
        if old is not None and old in arguments.positionals:
            arguments.replace_positional(old, new)
        elif arguments.has("--model"):
            arguments.set("--model", new)
        else:
            raise InputError(
                f"The recipe's command does not name its model in a way that autotune knows for {self.name!r}. "
                "Instead of `model`, vary the flag or the placeholder (`defaults.NAME`) that names it."
            )

    def speculation(self, launch: Launch) -> Speculation | None:
        return None

    def plain(self, launch: Launch, facts: ModelFacts) -> Settings:
        """16-bit KV, no speculation and no prefix cache, in the named knobs."""
        return {}

    def conflicts(self, launch: Launch, facts: ModelFacts) -> Iterator[Conflict]:
        """What does not work with this recipe and model, whatever the image's version."""
        yield from ()

    def obstacles(self, launch: Launch) -> Iterator[str]:
        """Yield each reason, with its fix, why a trial would not measure what this launch serves."""
        yield from ()

    def cautions(self, launch: Launch) -> Iterator[str]:
        """What the user should know about tuning this recipe."""
        yield from ()

    def draft_sampling(self) -> str | None:
        """The knob that makes a drafter sample its tokens when it is `probabilistic`, if there is one."""
        return None

    def fast_loader(self, launch: Launch, facts: ModelFacts) -> str | None:
        """Return the `--load-format`, also its package's name, that could safely load this launch's weights faster."""
        return None

    def with_fast_loader(self, launch: Launch, facts: ModelFacts) -> Launch:
        """Return `launch` with the fast loader, or as it is if it cannot take one."""
        loader = self.fast_loader(launch, facts)
        return self._write(launch, "--load-format", loader, facts) if loader else launch

    def with_reply_metrics(self, launch: Launch) -> Launch:
        """Return `launch` such that each reply tells its accepted drafts, if this version needs and has a flag."""
        return launch

    def compile_key(self, launch: Launch, facts: ModelFacts) -> Hashable:
        """Return a value that two launches share if the second reuses what the first compiled and tuned."""
        return None

    def cache_salt_is_exact(self, facts: ModelFacts) -> bool:
        """Return whether a request with a new `cache_salt` runs as it would with prefix caching off."""
        return False

    def loadable(self, repository: str, facts: ModelFacts) -> str | None:
        """The name by which this engine loads that repository; None if it holds another format."""
        return None

    def is_pooling(self, launch: Launch) -> bool:
        """Whether the server gives embeddings or scores, and no text."""
        return False

    def for_trial(self, launch: Launch, *, host: str, port: int, revisions: Mapping[str, str]) -> Launch:
        """`launch` with the edits that only a trial needs, and that are never exported."""
        arguments = self.arguments(launch)
        for flag, value in {"--host": host, "--port": port, **self.trial_flags}.items():
            arguments.set(flag, value)
        for weights in self.weights(launch):
            if revision := revisions.get(weights.name):
                self._pin(arguments, weights, revision)
        return arguments.launch()

    def _pin(self, arguments: Arguments, weights: Weights, revision: str) -> None:
        """Make the server load this revision, if it can be told to."""

    def port_of(self, launch: Launch) -> int:
        return whole(self.arguments(launch).get("--port")) or self.default_port

    def api_key(self, launch: Launch) -> str | None:
        keys = self.arguments(launch).text("--api-key") or launch.env.get(self.key_variable)
        return re.split(r"[ ,]", keys)[0] if keys else None

    def weights(self, launch: Launch) -> tuple[Weights, ...]:
        model = self._model(self.arguments(launch)) or launch.model
        return (Weights(model, launch.revision),) if model else ()

    def memory_share(self, launch: Launch) -> float | None:
        share = gist(self.arguments(launch).get(self.memory_flag))
        return float(share) if isinstance(share, int | float) else None

    def memory_margin_gib(self, launch: Launch) -> float | None:
        """Return the memory that the server leaves free if it sizes itself to take the rest; None if it does not."""
        return None

    def counters(self, metrics_text: str) -> Counters:
        return read_counters(metrics_text)

    def read_boot(self, launch: Launch, *, seconds: float, log: str, pages: Mapping[str, str]) -> Boot:
        """What the server says of itself in its log and on the pages at `info_paths`."""
        context = re.search(r'"max_model_len":\s*([0-9]+)', pages.get("/v1/models", ""))
        return Boot(seconds, context_tokens=whole(context[1]) if context else None)
