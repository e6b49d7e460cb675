"""Which names are knobs, and which values each may take. A value is never shell and never a secret."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable

from autotune.engines.base import ENV, SPECULATIVE
from autotune.engines.named import DTYPE, KV_DTYPE
from autotune.engines.values import truth, whole
from autotune.errors import InputError
from autotune.secrets import REFERENCE, TOKEN_SHAPE, hide_password
from autotune.space import METHOD, NAMED_KNOBS, NO_SPECULATION, PREFIX_CACHING, TOKENS, Value, spell
from autotune.spaces.secret_values import holds_secret
from autotune.spelling import did_you_mean

DEFAULTS = "defaults."
PLAIN_KNOBS = (*NAMED_KNOBS, "image", "model")
KINDS = f"A knob is one of {', '.join(PLAIN_KNOBS)}, a server flag such as --max-num-seqs, env.NAME or defaults.NAME."

_NAME = re.compile(r"--?[A-Za-z][\w.+-]*|env\.[A-Za-z_]\w*|(defaults|speculative)\.\w[\w.-]*", re.ASCII)
_OTHER_NAMES = {
    "enable_prefix_caching": PREFIX_CACHING,
    "kv_dtype": KV_DTYPE,
    "kv_cache": KV_DTYPE,
    "container": "image",
    "method": METHOD,
    "speculative_config": METHOD,
    "speculative_algorithm": METHOD,
    "speculative.method": METHOD,
    "speculative.num_speculative_tokens": TOKENS,
}
# bash runs what these variables hold.
_SHELL_VARIABLES = frozenset({"BASH_ENV", "ENV", "PS4", "PROMPT_COMMAND", "SHELLOPTS", "BASHOPTS"})
_PLAIN_WORDS = re.compile(r"[\w@%+=:,./~ -]*")
_PLAIN_JSON = re.compile(r'[\w@%+=:,./ "{}\[\]-]*')
_SHAPES = {
    **dict.fromkeys((DTYPE, METHOD), (r"\w[\w.+-]*(,\w[\w.+-]*)*", "one name")),
    KV_DTYPE: (r"\w[\w.+-]*(/\w+)?", "one name"),
    "image": (r"\w[\w.:/@-]*", "an image reference"),
    "model": (r"[\w/~.$].*", "a hub id or a path"),
    f"{SPECULATIVE}model": (r"[\w/~.$].*", "a hub id or a path"),
}


def is_knob(name: str) -> bool:
    return name in PLAIN_KNOBS or (bool(_NAME.fullmatch(name)) and name not in _OTHER_NAMES)


def check_name(name: str, where: str, *, others: Iterable[str] = ()) -> None:
    """Raise InputError unless `name` is a knob. `others` are further names that would be right here."""
    if name.startswith(ENV) and name.removeprefix(ENV) in _SHELL_VARIABLES:
        raise InputError(f"{where}: {name} cannot be a knob, because the shell would run its value. Remove it.")
    if is_knob(name):
        return
    raise InputError(f"{where}: {_shown(name)} is not a knob.{_hint(name, others)} {KINDS}")


def _hint(name: str, others: Iterable[str]) -> str:
    if name in _OTHER_NAMES:
        return f" Did you mean {_OTHER_NAMES[name]!r}?"
    # A name in capitals is likelier a variable than a slip, so it has to come closer.
    cutoff = 0.85 if name.isupper() else 0.7
    if hint := did_you_mean(name.lower().replace("-", "_"), (*PLAIN_KNOBS, *others), cutoff=cutoff):
        return hint
    if not re.fullmatch(r"[A-Za-z][\w-]*", name) or name in ("env", "defaults"):
        return ""
    prefixed = ENV + name if name.isupper() else "--" + name.replace("_", "-")
    return f" Did you mean {prefixed!r}?"


def checked(name: str, value: Value, where: str) -> Value:
    """Return `value` as the knob takes it, or raise InputError."""
    if name == METHOD and value in (None, False):
        return NO_SPECULATION
    if value is None and name not in ("image", "model") and not name.startswith(DEFAULTS):
        return None
    _refuse_secret(name, value, where)
    if wanted := _wanted(name, value):
        several = isinstance(value, str) and re.search(r"\w(, ?| )\w", value) and name in NAMED_KNOBS
        hint = " In a space, choices go in square brackets: [a, b]." if several else ""
        raise InputError(f"{where}: {name} takes {wanted}, not {_shown(value)}.{hint}")
    return truth(value) if name == PREFIX_CACHING else whole(value) if name == TOKENS else value


def _wanted(name: str, value: Value) -> str | None:
    """Describe what the knob takes, or return None if `value` is that."""
    if not spell(value).isprintable() or (isinstance(value, float) and value - value != 0):
        return "a finite number or one line of text"
    if name == PREFIX_CACHING:
        return "true or false" if truth(value) is None else None
    if name == TOKENS:
        fits = "," not in str(value) and whole(value)
        return None if fits else f"a whole number from 1 up (no speculation is {METHOD} {NO_SPECULATION})"
    if name.startswith(DEFAULTS) and (value is None or not _stays_text(spell(value))):
        return "plain words or JSON with no shell syntax, since a placeholder is pasted into the recipe's command"
    pattern, what = _SHAPES.get(name, (None, None))
    return what if pattern and not (isinstance(value, str) and re.fullmatch(pattern, value)) else None


def _stays_text(text: str) -> bool:
    if _PLAIN_WORDS.fullmatch(text) or REFERENCE.fullmatch(text):
        return True
    try:
        return bool(_PLAIN_JSON.fullmatch(text)) and isinstance(json.loads(text), dict | list)
    except (ValueError, RecursionError):
        return False


def _refuse_secret(name: str, value: Value, where: str) -> None:
    if isinstance(value, str) and holds_secret(name, value):
        raise InputError(
            f"{where}: the value of {name} looks like a secret or holds one, and settings are stored and shown. Put "
            "the secret in your environment, and write a reference such as '${API_KEY}' in its place."
        )


def _shown(value: Value) -> str:
    text = hide_password(TOKEN_SHAPE.sub("***", spell(value)))
    return repr(text if len(text) <= 60 else f"{text[:57]}...")
