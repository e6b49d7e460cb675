"""Signs of damage that show in any reply, whatever was asked. Pure.

What the prompt itself holds or asks for is never a sign: a model may copy it.
"""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Callable

LOOP = "end in a loop"
EMPTY = "are empty"
EXCLAMATIONS = "turn to !!!!"
STUTTER = "stutter"
FOREIGN_WORD = "mix in a word of another script"
NATURAL = frozenset((LOOP, EMPTY, STUTTER, FOREIGN_WORD))  # a sound model gives these too, now and then
STRAY = "hold stray characters"
OTHER_SCRIPT = "slip into another script"
BY_CHANCE = frozenset((STRAY, OTHER_SCRIPT))  # and these when it samples, since any token may then be drawn

_LEAST_CHARS = 12  # of a reply in which a pattern means anything
_LONGEST_UNIT = 240  # characters: a few sentences
_REPEATS = 4  # three can be a refrain
_LOOP_CHARS = 48
_WIDEST_LINE = 400  # characters; no rule, padding or row of zeros in a sound reply is longer
_MOST_BLANK_LINES = 24
_LONGEST_INDENT = 48
_FEW = 3  # odd characters that a sound reply may hold: an icon, a new emoji, a character cut by the limit
_FOREIGN_LETTERS, _FOREIGN_SHARE = 8, 0.1  # more than a name or a term in its own script
_QUESTION_CHARS = 2000  # the end of a prompt, where the request of the moment stands

# Token 0 is "!" in many vocabularies, and is what NaN logits choose.
_EXCLAMATIONS = re.compile(r"!{32}|!{8}\s*$|^\s*!{4,}\s*$")
_STUTTER = re.compile(r"\b([^\W\d]{2,20} )\1{11}")
_LAYOUT = re.compile(r"[\s\d\-=_*#|:+~.,;/\\'\"`()\[\]{}<>\u2500-\u259f]")  # of rules, tables, arrays and drawings
_SPECIAL_TOKEN = re.compile(
    r"(?<![\"'`])"  # in quotes, it is being talked about
    r"(?:<[|\uff5c][\w\u2581]{2,40}[|\uff5c]>|<(?:unk|pad|bos|eos|(?:start|end)_of_turn|unused\d+)>|\[/?INST\]|\[PAD\d*\]"
    r"|(?:\u0120[A-Za-z]+){3}|(?:\u2581[A-Za-z]+){3})"  # a tokenizer's own marks for a space
)
_QUOTED = re.compile(r"\"[^\"\n]{1,80}\"|(?<!\w)'[^'\n]{1,80}'|\u201c[^\u201d\n]{1,80}\u201d|\([^()\n]{1,40}\)")
_ASKS_FOR_LANGUAGES = re.compile(
    r"(?i)translat|tradu[cizk]|übersetz|перев[оеё]д|翻[译訳譯]|번역|languages|multilingual|i18n|locali[sz]|unicode"
)
# Scripts, by the first word of their letters' Unicode names. Others count only when the prompt holds them.
_SAME_SCRIPT = dict.fromkeys(("HIRAGANA", "KATAKANA", "KATAKANA-HIRAGANA", "IDEOGRAPHIC", "HALFWIDTH"), "CJK")
_LANGUAGES = {
    "CJK": "chin|mandarin|cantonese|japan|kanji|korea",
    "HANGUL": "korea",
    "CYRILLIC": "russ|ukrain|bulgar|serbia|cyrillic",
    "ARABIC": "arab|persian|farsi|urdu",
    "HEBREW": "hebrew|yiddish",
    "THAI": "thai",
    "DEVANAGARI": "hindi|sanskrit|marathi|nepal",
}
_NOTATION = re.compile(r"[\0-\u03ff\u1d00-\u2bff\uff00-\uff60\U0001d400-\U0001d7ff]")  # Latin, Greek and mathematics


def symptom(text: str, prompt: str = "") -> str | None:
    """Say how `text` is broken, in a phrase that completes "replies ..."."""
    return next((kind for kind, shows in _SYMPTOMS.items() if shows(text, prompt)), None)


def loops(text: str, prompt: str = "") -> bool:
    """Whether `text` ends in one piece said over and over, for a good part of its length."""
    words = " ".join(text.split())
    if len(words) < _LEAST_CHARS:
        return False
    most_of_it = len(words) * 3 // 4
    least = min(most_of_it, max(_LOOP_CHARS, len(words) // 4))
    for unit in range(1, _LONGEST_UNIT):
        span = max(least, unit * _REPEATS)
        if span > len(words) or words[-span:-unit] != words[unit - span :]:
            continue
        if not _LAYOUT.sub("", words[-unit:]):
            span = min(len(words), _WIDEST_LINE)
            if words[-span:-unit] != words[unit - span :]:
                return False
        return words[-span:] not in " ".join(prompt.split())
    return False


def _runs_on_in_whitespace(text: str, prompt: str) -> bool:
    for run in re.findall(r"\s{8,}", text):
        endless = len(run) > _WIDEST_LINE or run.count("\n") > _MOST_BLANK_LINES
        if endless and run not in prompt:
            return True
    said = text.rstrip()
    tail = text[len(said) :]
    return len(tail) > len(said) and (not said or len(tail) > _LONGEST_INDENT or tail.count("\n") > _FEW)


def _not_copied(pattern: re.Pattern[str]) -> Callable[[str, str], bool]:
    return lambda text, prompt: any(found[0].strip() not in prompt for found in pattern.finditer(text))


def _has_stray_characters(text: str, prompt: str) -> bool:
    odd = 0
    for mark, count in Counter(text.rstrip("\ufffd") or text).items():
        category = unicodedata.category(mark)
        if mark.isspace() or (mark != "\ufffd" and category not in ("Cc", "Co", "Cn", "Cs")) or mark in prompt:
            continue
        if category == "Cc" and mark != "\x1b":  # a reply about terminals may hold an escape
            return True
        odd += count
    return odd >= _FEW


def _is_symbol_soup(text: str, prompt: str) -> bool:
    marks = _LAYOUT.sub("", text)
    symbols = [mark for mark in marks if mark.isascii() and not mark.isalnum()]
    mostly_symbols = len(symbols) > max(_LEAST_CHARS, 0.7 * len(marks), 0.3 * len(text))
    return mostly_symbols and len(set(symbols)) > _FEW and text.strip() not in prompt


def _changes_script(text: str, prompt: str) -> bool:
    unquoted = _QUOTED.sub(" ", text)
    strange = _unexplained(unquoted, prompt)
    return len(strange) >= _FEW or strange.total() >= max(_FOREIGN_LETTERS, _FOREIGN_SHARE * len(unquoted))


def _has_foreign_word(text: str, prompt: str) -> bool:
    glued = re.findall(r"(?<=[a-z]{2})[^\0-\u03ff]|[^\0-\u03ff](?=[a-z]{2})", _QUOTED.sub(" ", text))
    return bool(_unexplained("".join(glued), prompt))


def _unexplained(text: str, prompt: str) -> Counter[str]:
    """Count the letters of `text`, by script, for which the prompt gives no reason."""
    written = _scripts(text)
    if not written or _ASKS_FOR_LANGUAGES.search(prompt[-_QUESTION_CHARS:]):
        return Counter()
    known = set(_scripts(prompt))
    known |= {script for script, names in _LANGUAGES.items() if re.search(rf"(?i)\b(?:{names})", prompt)}
    if "HANGUL" in known:
        known.add("CJK")
    return Counter({script: count for script, count in written.items() if script not in known})


def _scripts(text: str) -> Counter[str]:
    """Count the letters, by script, that are no part of English or of formulas."""
    found: Counter[str] = Counter()
    for letter, count in Counter(_NOTATION.sub("", text)).items():
        if letter.isalpha():
            script = unicodedata.name(letter, "UNKNOWN").split()[0]
            found[_SAME_SCRIPT.get(script, script)] += count
    del found["LATIN"]
    return found


_SYMPTOMS: dict[str, Callable[[str, str], bool]] = {
    "run on in whitespace": _runs_on_in_whitespace,
    EXCLAMATIONS: _not_copied(_EXCLAMATIONS),
    STRAY: lambda text, prompt: _has_stray_characters(text, prompt) or _is_symbol_soup(text, prompt),
    "leak special tokens": _not_copied(_SPECIAL_TOKEN),
    OTHER_SCRIPT: _changes_script,
    FOREIGN_WORD: _has_foreign_word,
    LOOP: loops,
    STUTTER: _not_copied(_STUTTER),
}
