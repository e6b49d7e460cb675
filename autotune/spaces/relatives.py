"""A model's relatives: drafters that were trained for it, and other checkpoints of it."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from autotune.engines import Engine, engine_for
from autotune.engines.checkpoint import Checkpoint
from autotune.engines.named import method_in_name, method_name
from autotune.errors import InputError
from autotune.files import read_text
from autotune.launch import Launch
from autotune.recipes import render
from autotune.recipes.read.registries import registries
from autotune.records import ModelFacts, Source
from autotune.space import DRAFTER, METHOD, NO_SPECULATION
from autotune.spaces.knobs import checked

# The words in a checkpoint's name that say how it was packed or by whom, and not which model it is.
_PACKING = re.compile(
    r"(nv|mx)?fp\d+|b?f16|int\d|\d+bits?|w\da\d+|awq|gptq|autoround|gguf|dynamic|block|quantized|hybrid|mixed"
    r"|ud|i?q\d|k|xl|[sml]|0|nvidia|meta|vllm|speculator|b\d+|it"
)
_DRAFTER_WORD = re.compile(r"dflash\d?|dspark|eagle-?3?|assistant$|^mtp")
_HUB_ID = r"\w[\w.-]*/[\w.-]+"
_LARGEST_RECIPE = 200_000  # bytes


@dataclass(frozen=True)
class Relative:
    """A drafter or a checkpoint, and where it was found."""

    name: str  # as the engine takes it
    method: str | None = None  # None for a checkpoint
    tokens: int | None = None  # the count that a drafter was trained for
    source: str = ""
    on_disk: bool = False
    is_certain: bool = True  # False if only its shapes fit, and its name is another model's
    size_bytes: int | None = None

    @property
    def flag(self) -> str:
        """The option that adds it to a study."""
        if self.method is None:
            return f"--checkpoint {self.name}"
        return (
            f"--drafter {self.name}"
            if method_in_name(self.name) == self.method
            else f"--drafter {self.method}={self.name}"
        )


def family(name: str) -> tuple[str, ...]:
    """Return the words that the names of one model's checkpoints and drafters have in common."""
    parts = name.lower().partition(":")[0].rstrip("/").split("/")
    cached = next((part.split("--", 2)[-1] for part in parts if part.startswith("models--")), None)
    stem = re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", cached or parts[-1])
    before, *after = _DRAFTER_WORD.split(stem, maxsplit=1)
    words = re.split(r"[-_]|\.(?!\d)", before.strip("-_.") or "".join(after))
    kept = [word for word in words if not _PACKING.fullmatch(word)]
    # Publishers join and order these freely: Llama-3.1-8B-Instruct is LLaMA3.1-Instruct-8B.
    return tuple(sorted(piece for word in kept for piece in re.findall(r"\d[\d.]*[a-z]?|[a-z]+", word)))


def find_relatives(
    source: Source, launch: Launch, facts: ModelFacts, cache: Mapping[str, ModelFacts]
) -> list[Relative]:
    """Find a model's relatives in the host's `cache`, the recipes on this machine and the shipped table, in order."""
    engine = engine_for(launch.engine)
    loaded = [weights.name for weights in engine.weights(launch)]
    names = [name for name in (*loaded[:1], launch.model) if name]
    families = {family(name) for name in names} - {()}
    found: dict[str, Relative] = {}
    for relative in (*_in_cache(cache, facts, families), *_in_recipes(source, engine, families), *_in_table(families)):
        cached = cache.get(relative.name)
        name = engine.loadable(relative.name, cached or ModelFacts())
        is_own = any(_same_repository(relative.name, own) for own in (*loaded, *names))
        is_for_another_engine = _rows().get(relative.name, {}).get("engine", engine.name) != engine.name
        if not name or is_own or is_for_another_engine or (cached and not all(_shapes(relative, cached, facts))):
            continue
        if earlier := found.get(name):  # a recipe or the table vouches for what the cache only suggests
            found[name] = replace(earlier, tokens=earlier.tokens or relative.tokens, is_certain=True)
        elif cached:
            found[name] = replace(relative, name=name, on_disk=True, size_bytes=cached.size_bytes)
        else:
            found[name] = replace(relative, name=name)
    return list(found.values())


def named_relatives(
    drafters: tuple[str, ...], checkpoints: tuple[str, ...], cache: Mapping[str, ModelFacts]
) -> tuple[Relative, ...]:
    """Read and check `--drafter [METHOD=]NAME` and `--checkpoint NAME`."""
    named = []
    for text in drafters:
        stated, _, name = text.rpartition("=")
        name = str(checked(DRAFTER, name.strip(), "--drafter"))
        facts = cache.get(name, ModelFacts())
        method = method_name(checked(METHOD, stated.strip(), "--drafter")) if stated else _method_of(name, facts)
        if method in (None, NO_SPECULATION):
            raise InputError(
                f"--drafter: the name {name} does not tell which method it is for. Say so, as in "
                f"`--drafter draft_model={name}`; others are dflash, dspark, eagle3 and mtp."
            )
        named.append(Relative(name, method, _trained_tokens(method, facts) or _rows().get(name, {}).get("tokens")))
    return (*named, *(Relative(str(checked("model", name, "--checkpoint"))) for name in checkpoints))


def _same_repository(repository: str, own: str) -> bool:
    return repository == own.partition(":")[0] or f"models--{repository.replace('/', '--')}/" in f"{own}/"


def _method_of(name: str, facts: ModelFacts) -> str | None:
    config = facts.config or {}
    signs = [config.get("speculators_model_type"), config.get("architectures"), "dflash" * ("dflash_config" in config)]
    stated = re.search(r"dspark|dflash|eagle3", str(signs).lower())
    # DSpark's drafters are built on DFlash's, and may keep its config.
    return method_in_name(name) or (stated[0] if stated else None)


def _trained_tokens(method: str | None, facts: ModelFacts) -> int | None:
    checkpoint = Checkpoint(facts)
    block = checkpoint.count("dspark_block_size") or checkpoint.count("block_size")
    return block - 1 if block and method == "dflash" else block  # DFlash's block counts the token that it starts from


def _shapes(relative: Relative, its: ModelFacts, model: ModelFacts) -> list[bool]:
    """Tell, for each size that both configs state, whether they agree."""
    own, other = Checkpoint(model), Checkpoint(its)
    pairs = [(own.count("vocab_size"), other.count("vocab_size"))]
    if relative.method not in ("mtp", "draft_model"):  # these have a width of their own
        layers = other.count("num_target_layers" if relative.method else "num_hidden_layers")
        pairs += [(own.count("hidden_size"), other.count("hidden_size")), (own.count("num_hidden_layers"), layers)]
    return [mine == theirs for mine, theirs in pairs if mine and theirs]


def _in_cache(cache: Mapping[str, ModelFacts], model: ModelFacts, families: set[tuple[str, ...]]) -> Iterator[Relative]:
    for name, facts in cache.items():
        method = _method_of(name, facts)
        relative = Relative(name, method, _trained_tokens(method, facts), "the host's cache")
        verifier = re.search(r"name_or_path': '([^']+)", str((facts.config or {}).get("speculators_config")))
        is_named_alike = family(verifier[1] if verifier else name) in families
        shapes = _shapes(relative, facts, model)
        if all(shapes) and is_named_alike:
            yield relative
        elif all(shapes) and method and len(shapes) > 1:
            # A fine-tune can use its base's drafter, but the next generation of a model often has the same shapes too.
            yield replace(relative, is_certain=False)


def _recipe_files(source: Source) -> Iterator[tuple[str, Path]]:
    """Yield the recipes beside the study's own, as in a clone of eugr's, and those of sparkrun's registries."""
    if source.folder:
        yield from ((path.name, path) for path in sorted(Path(source.folder).glob("*.y*ml")))
    for registry in registries():
        yield from ((f"@{registry.name}/{path.stem}", path) for path in sorted(registry.recipes.rglob("*.y*ml")))


def _in_recipes(source: Source, engine: Engine, families: set[tuple[str, ...]]) -> Iterator[Relative]:
    """Yield what other recipes for this model load. A registry holds hundreds, so only these are rendered."""
    for label, path in _recipe_files(source):
        with suppress(InputError, OSError):  # another's broken recipe is no concern of this study
            text = read_text(path) if path.is_file() and path.stat().st_size < _LARGEST_RECIPE else ""
            model = re.search(rf"(?m)^model: *[\"']?({_HUB_ID})(?![\w/.-])", text)
            if not model or family(model[1]) not in families:
                continue
            yield Relative(model[1], source=f"the recipe {label}")
            launch = render(Source(str(path), text, str(path.parent)))
            drafting = engine.speculation(launch) if launch.engine == engine.name else None
            if (
                drafting
                and drafting.drafter
                and re.fullmatch(_HUB_ID, drafting.drafter)
                and drafting.drafter != model[1]
            ):
                yield Relative(drafting.drafter, drafting.method, drafting.tokens, f"the recipe {label}")


@functools.cache
def _rows() -> dict[str, dict[str, Any]]:
    """Read the shipped table, by name."""
    by_source = yaml.safe_load(files(__package__).joinpath("relatives.yaml").read_text())
    return {name: {**(row or {}), "source": source} for source, rows in by_source.items() for name, row in rows.items()}


def _in_table(families: set[tuple[str, ...]]) -> Iterator[Relative]:
    for name, row in _rows().items():
        if family(name) in families:
            yield Relative(name, method_in_name(name), row.get("tokens"), row["source"])
