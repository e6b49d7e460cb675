"""llama.cpp's llama-server."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import ClassVar

from autotune.engines import gguf_names
from autotune.engines.arguments import Arguments
from autotune.engines.base import SPECULATIVE, Batching, Conflict, Speculation, Weights
from autotune.engines.llama_cpp_flags import BUILD, SYNTAX
from autotune.engines.named import DTYPE, KV_DTYPE, KnownEngine, first, method_in_name, method_name, speculating
from autotune.engines.values import gist, json_object, truth, whole
from autotune.errors import InputError
from autotune.launch import Launch
from autotune.recipes.programs import Program
from autotune.records import Boot, ModelFacts
from autotune.space import DRAFTER, METHOD, NO_SPECULATION, PREFIX_CACHING, Settings, Value

_KEYS, _VALUES = "--cache-type-k", "--cache-type-v"
_TYPE, _DRAFT_FILE, _DRAFT_REPO = "--spec-type", "--spec-draft-model", "--spec-draft-hf"
_TYPES = {
    "ngram": "ngram-simple",
    "draft_model": "draft-simple",
    "mtp": "draft-mtp",
    "eagle3": "draft-eagle3",
    "dflash": "draft-dflash",
    "dspark": "draft-dspark",
}
_DFLASH2 = "draft-dflash2"
_MODEL_FLAGS = ("--model", "--hf-repo", "--model-url", "--docker-repo")
_BUILT_IN_MODEL = re.compile(r"--(?!spec-).*-(default|spec)")  # such as --gpt-oss-20b-default
_DRAFT_TOKENS = "--spec-draft-n-max"
# By type: the token count and its default, then the shortest draft that is used and its default.
_SIZES = {
    **dict.fromkeys(("ngram-simple", "ngram-map-k", "ngram-map-k4v"), ("size-m", 48, "size-n", 12)),
    "ngram-mod": ("n-max", 64, "n-min", 48),
    "draft": ("n-max", None, "n-min", 0),  # 16 in build 9222 and 3 in 11434
}

# Warnings that name a flag which the server then leaves out.
_IGNORED = (
    r"(--[a-z-]+) (requires [^\n,]+), disabling",
    r"(\w+) (is not supported by [^\n,]+), it will be disabled",
    r"(--[a-z-]+) option (will be ignored)",
)


def _is_repo(model: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?", model)) and not model.lower().endswith(".gguf")


def _is_quantised(name: Value) -> bool:
    return "q" in str(name).lower()


class LlamaCpp(KnownEngine):
    """llama.cpp, which serves GGUF files."""

    program = Program(
        r"llama-server |llama server? ",
        entrypoint=("llama-server",),
        runtime=r"llama[-._]?cpp",
        image=r"llama[-._]?cpp|llama-server",
        own_flags=r"-hf|-ngl|--n-gpu-layers|--ctx-size|.*\.gguf",
    )
    varying_defaults = (_DRAFT_TOKENS, "--draft-max")
    batching = Batching("--ubatch-size", (512, 1024, 2048))  # --parallel would divide the context between the slots
    model_description = "GGUF header"
    syntax = SYNTAX
    info_paths = ("/props",)
    default_port = 8080
    key_variable = "LLAMA_API_KEY"
    named_flags: ClassVar[Mapping[str, str]] = {
        _KEYS: KV_DTYPE,
        _VALUES: KV_DTYPE,
        "--cache-prompt": PREFIX_CACHING,
        _TYPE: METHOD,
    }
    trial_flags: ClassVar[Settings] = {
        "--metrics": True,
        **dict.fromkeys(("--api-prefix", "--ssl-key-file", "--ssl-cert-file")),
    }

    def memory_margin_gib(self, launch: Launch) -> float | None:
        """--fit, which is on by default, chooses the context if none is given, and leaves --fit-target MiB free."""
        arguments = self.arguments(launch)
        if arguments.has("--ctx-size") or truth(arguments.get("--fit")) is False:
            return None
        first_device = re.match(r"\d+", arguments.text("--fit-target") or "")
        return int(first_device[0]) / 1024 if first_device else 1.0

    def _model(self, arguments: Arguments) -> str | None:
        return arguments.text("--hf-repo") or arguments.text("--model")

    def _set_model(self, arguments: Arguments, old: str | None, new: str) -> None:
        # sparkrun also takes repo:quant after -m, and turns it into a path itself.
        keeps_flag = not arguments.has("--hf-repo") and old is not None and _is_repo(old)
        flag, other = ("-hf", "-m") if _is_repo(new) and not keeps_flag else ("-m", "-hf")
        arguments.remove(other, "--hf-file", "--model-url")
        arguments.set(flag, new)

    def _get(self, launch: Launch, knob: str, facts: ModelFacts) -> Value:
        arguments = self.arguments(launch)
        if knob == PREFIX_CACHING:
            return arguments.switch("--cache-prompt")
        if knob == KV_DTYPE:
            return self._format(launch, knob, "/".join(arguments.text(f) or "f16" for f in (_KEYS, _VALUES)), facts)
        model = arguments.text("--hf-file") or self._model(arguments) or ""
        quant = model.partition(":")[2] if _is_repo(model) else gguf_names.type_of(model)
        return gguf_names.type_name(quant or "auto")

    def _format(self, launch: Launch, knob: str, name: str, facts: ModelFacts) -> str:
        if knob == DTYPE:
            return str(self._get(launch, knob, facts)) if name == "auto" else gguf_names.type_name(name)
        kinds = ("f16" if kind == "auto" else gguf_names.type_name(kind) for kind in name.split("/"))
        return "/".join(dict.fromkeys(kinds))

    def _set(self, launch: Launch, knob: str, value: Value, facts: ModelFacts) -> Launch:
        arguments = self.arguments(launch)
        if knob == DTYPE:
            return self._with_weights(launch, gguf_names.type_name(str(value)), facts)
        if knob == PREFIX_CACHING:
            arguments.set("--cache-prompt", value)
        else:
            keys, _, values = self._format(launch, knob, str(value or "auto"), facts).partition("/")
            arguments.set("-ctk", keys)
            arguments.set("-ctv", values or keys)
        return arguments.launch()

    def _with_weights(self, launch: Launch, kind: str, facts: ModelFacts) -> Launch:
        arguments = self.arguments(launch)
        flag = next(filter(arguments.has, ("--hf-file", "--hf-repo")), "--model")
        old = arguments.text(flag)
        if not (new := self._sibling(arguments, kind, facts)):
            kinds = sorted({found for found in map(gguf_names.type_of, facts.files) if found})
            there = [other for other in kinds if self._sibling(arguments, other, facts)]
            choices = f"choose from {', '.join(there)}, " if there else ""
            raise InputError(
                f"dtype={kind} picks a GGUF file of that type beside {old}, and there is none. Make one with "
                f"llama-quantize, {choices}or name the files with `model`."
            )
        arguments.set(flag, new)
        return replace(arguments.launch(), model=new if launch.expanded(launch.model or "") == old else launch.model)

    def _sibling(self, arguments: Arguments, kind: str, facts: ModelFacts) -> str | None:
        in_repo = arguments.text("--hf-file")
        model = in_repo or self._model(arguments) or ""
        listed = [file for file in facts.files if file.lower().endswith(".gguf")]
        if _is_repo(model):
            repo, _, quant = model.partition(":")
            found = not listed or gguf_names.of_type(listed, kind)
            return f"{repo}:{kind if quant.islower() else kind.upper()}" if found else None
        if not listed:
            return gguf_names.renamed(model, kind)
        file = gguf_names.sibling(model, kind, listed)
        return file and (file if in_repo else posixpath.join(posixpath.dirname(model), file))

    def speculation(self, launch: Launch) -> Speculation | None:
        arguments = self.arguments(launch)
        drafter = arguments.text(_DRAFT_REPO) or arguments.text(_DRAFT_FILE)
        method = method_name(arguments.text(_TYPE))
        if method == NO_SPECULATION and drafter:
            method = method_in_name(drafter) or "draft_model"  # later builds tell it from the file
        elif method == NO_SPECULATION and arguments.has("--spec-default"):
            method = "ngram_mod"
        if not (sizes := _SIZES.get(self._family(method))):
            return speculating(method, None, drafter)
        default = sizes[1] or whole(self.dialect.default(_DRAFT_TOKENS))
        stated = whole(arguments.get(self._own_flag(arguments, method, sizes[0])))
        return speculating(method, stated or default, drafter)

    def _family(self, method: str) -> str:
        """The word in the names of a method's flags. Of several types in a list, the first is tuned."""
        kind = _TYPES.get(method.split(",")[0], method.split(",")[0].replace("_", "-"))
        return kind if kind.startswith("ngram") else "draft"

    def _own_flag(self, arguments: Arguments, method: str, key: str) -> str:
        shared = f"--spec-ngram-{key}"  # older builds have one flag for all n-gram types
        older = any(arguments.has(f"--spec-ngram-{size}") for size in ("size-m", "size-n"))
        own = f"--spec-{self._family(method)}-{key}"
        older |= not self.dialect.takes(own) and shared in self.dialect.usage.flags
        return shared if older and key.startswith("size") else own

    def usual_tokens(self, method: Value) -> int:
        sizes = _SIZES.get(self._family(method_name(method)))
        return (sizes and sizes[1]) or super().usual_tokens(method)

    def _speculative_flag(self, arguments: Arguments, knob: str) -> str:
        key = knob.removeprefix(SPECULATIVE).replace("_", "-")
        return self._own_flag(arguments, method_name(arguments.text(_TYPE)), key)

    def _set_speculative(self, arguments: Arguments, knob: str, value: Value) -> None:
        if knob != DRAFTER:
            super()._set_speculative(arguments, knob, value)
            return
        flag, other = ("-hfd", "-md") if _is_repo(str(value)) else ("-md", "-hfd")
        arguments.remove(other)
        arguments.set(flag, value)

    def _set_method(self, arguments: Arguments, method: str | None) -> None:
        arguments.remove_where(lambda flag: flag != _TYPE and bool(re.search(r"^--spec-|-draft$", flag)))
        if method is not None or arguments.has(_TYPE):
            name = method_name(method)
            arguments.set(_TYPE, method if method == _DFLASH2 else _TYPES.get(name, name.replace("_", "-")))

    def _set_tokens(self, arguments: Arguments, method: str, tokens: int) -> None:
        if not (sizes := _SIZES.get(self._family(method))):
            return  # ngram-cache has no count
        longest, shortest = (self._own_flag(arguments, method, key) for key in (sizes[0], sizes[2]))
        arguments.set(longest, tokens)
        # A count below the shortest draft would never draft at all, and nothing would say so.
        if (whole(arguments.get(shortest)) or sizes[3]) > tokens:
            arguments.set(shortest, tokens)

    def _coupled(self, recipe: Launch, edited: Launch, stated: Collection[str], facts: ModelFacts) -> Launch:
        """Give a new DFlash drafter the type of its own generation, where its name tells that."""
        arguments, drafter = self.arguments(edited), self.value_of(edited, DRAFTER, facts)
        generation = re.search(r"dflash2?(?!\d)", str(drafter).lower())
        is_new = drafter != self.value_of(recipe, DRAFTER, facts) and _TYPE not in stated
        if is_new and generation and method_name(arguments.text(_TYPE)) == "dflash":
            arguments.set(_TYPE, f"draft-{generation[0]}")
        return arguments.launch()

    def obstacles(self, launch: Launch) -> Iterator[str]:
        arguments = self.arguments(launch)
        has_model = any(map(arguments.has, _MODEL_FLAGS)) or any(_BUILT_IN_MODEL.fullmatch(f) for f in launch.argv)
        if not has_model and not arguments.has("--help"):
            preset = arguments.text("--models-preset")
            fix = f"Give its preset, {preset}, as the recipe with `--service SECTION`" if preset else "Add `-m FILE`"
            yield (
                "The recipe names no model, so llama.cpp runs as a router for several, and a study tunes only one. "
                f"{fix} to choose the model."
            )

    def conflicts(self, launch: Launch, facts: ModelFacts) -> Iterator[Conflict]:
        yield from super().conflicts(launch, facts)
        arguments = self.arguments(launch)
        own = self._get(launch, DTYPE, facts)
        yield Conflict(
            {
                DTYPE: lambda kind: (
                    kind not in (own, "auto")
                    and not (
                        facts.files and self._sibling(arguments, self._format(launch, DTYPE, str(kind), facts), facts)
                    )
                )
            },
            "no GGUF file of this type was found beside the model",
        )
        yield Conflict(
            {
                "--flash-attn": lambda on: truth(on) is False,
                KV_DTYPE: lambda kinds: _is_quantised(str(kinds).split("/")[-1]),
            },
            "a quantised V cache needs flash attention",
            way_out=("--flash-attn", "on"),
        )
        for flag in ("--spec-synth-len", "--spec-synth-rates"):
            reason = "it accepts drafts that the model would not have written"
            yield Conflict({flag: lambda value: value is not None and gist(value) not in (0, -1)}, reason, lossy=True)

    def _respelled(self, launch: Launch, facts: ModelFacts) -> Launch:
        arguments = self.arguments(launch)
        old = arguments.spelling("--mmap")
        if old and not self.dialect.takes(old) and "--load-mode" in self.dialect.usage.flags:
            arguments.respell(old, "--load-mode", ("mmap" if arguments.switch("--mmap") else "none",))
        return super()._respelled(arguments.launch(), facts)

    def draft_sampling(self) -> str | None:
        return f"{SPECULATIVE}sampling" if "--spec-draft-sampling" in self.dialect.usage.flags else None

    def loadable(self, repository: str, facts: ModelFacts) -> str | None:
        kinds = sorted({kind for file in facts.files if (kind := gguf_names.type_of(file))})
        kinds = [kind for kind in kinds if gguf_names.of_type(facts.files, kind)]
        if kinds:
            return f"{repository}:{kinds[0].upper()}"
        return repository if "gguf" in repository.lower() else None

    def cautions(self, launch: Launch) -> Iterator[str]:
        build = whole(first(r":(?:.*-)?b(\d{4,})\b", launch.image or ""))
        if build and build < BUILD and not self.dialect.usage.flags:
            yield (
                f"The image's tag names llama.cpp build {build}, and new flags are written as build {BUILD} spells "
                "them, unless the image lists others when the study starts."
            )

    def plain(self, launch: Launch, facts: ModelFacts) -> Settings:
        return {**super().plain(launch, facts), KV_DTYPE: "f16"}

    def is_pooling(self, launch: Launch) -> bool:
        return any(map(self.arguments(launch).switch, ("--embedding", "--rerank")))

    def weights(self, launch: Launch) -> tuple[Weights, ...]:
        found = super().weights(launch)
        if found and (kind := gguf_names.type_of(self.arguments(launch).text("--hf-file") or "")):
            found = (replace(found[0], name=f"{found[0].name.partition(':')[0]}:{kind.upper()}"),)
        speculation = self.speculation(launch)
        return (*found, Weights(speculation.drafter, is_drafter=True)) if speculation and speculation.drafter else found

    def _read_boot(self, launch: Launch, boot: Boot, log: str, pages: Mapping[str, str]) -> Boot:
        props = json_object(pages.get("/props")) or {}
        logged_context = first(r"(?:new slot, n_ctx|n_ctx_slot) = (\d+)", log)
        per_slot = whole(first(r'"n_ctx":\s*(\d+)', pages.get("/props", "")) or logged_context)
        slots = whole(props.get("total_slots") or first(r"n_slots = (\d+)", log))
        arguments = self.arguments(launch)
        shared = truth(first(r"kv_unified = '(\w+)'", log))
        if shared is None:  # older builds do not say; their slots divide the context only when their number is given
            shared = arguments.switch("--kv-unified") or not whole(arguments.get("--parallel"))
        return replace(
            boot,
            phases_s=self._phases(log),
            version=str(props["build_info"]) if props.get("build_info") else None,
            context_tokens=per_slot,
            kv_capacity_tokens=per_slot and per_slot * (1 if shared else slots or 1),
            seats=slots,
            drafts_by_batch_size=bool(whole(arguments.get("--spec-max-active"))),  # a flag of some forks
            resolved={
                DTYPE: gguf_names.type_of(str(props.get("model_path", ""))),
                METHOD: self._running_method(launch, log),
            },
            no_effect=dict(self._silent_no_ops(launch, log)),
        )

    def _running_method(self, launch: Launch, log: str) -> str | None:
        if "no implementations specified for speculative" in log:
            return NO_SPECULATION
        if not self.arguments(launch).has(_TYPE):
            return None  # no method was asked for, so the one that the server chose is not a mismatch
        running = re.findall(r"adding speculative implementation '([\w-]+)'", log)
        return method_name(running[0]) if len(running) == 1 else None

    def _phases(self, log: str) -> dict[str, float]:
        marks = {
            "weights": r"(?:main|load_model): loading model",
            "warm-up": "warming up the model",
            "": ": model loaded",
        }
        found = {phase: re.search(rf"(\d+)\.(\d\d)\.(\d{{3}})\.\d{{3}} .*{line}", log) for phase, line in marks.items()}
        starts = [(phase, int(at[1]) * 60 + int(at[2]) + int(at[3]) / 1000) for phase, at in found.items() if at]
        return {phase: round(end - start, 3) for (phase, start), (_, end) in pairwise(starts)}

    def _silent_no_ops(self, launch: Launch, log: str) -> Iterator[tuple[str, str]]:
        arguments = self.arguments(launch)
        for name, why in (found for warning in _IGNORED for found in re.findall(warning, log)):
            if spelling := arguments.spelling(f"--{name.lstrip('-')}"):
                yield spelling, f"the log says that it {why}"
        if not (speculation := self.speculation(launch)):
            return
        if not (sizes := _SIZES.get(self._family(speculation.method))):
            return
        shortest = whole(arguments.get(self._own_flag(arguments, speculation.method, sizes[2]))) or sizes[3]
        if "map" not in speculation.method and (speculation.tokens or 0) < shortest:
            yield METHOD, f"drafts of {speculation.tokens} tokens are shorter than the {shortest} that it needs"


ENGINE = LlamaCpp("llama_cpp")
