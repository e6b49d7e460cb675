"""Meaningful text of any length, the same for the same seed.

Sentences are built from short interchangeable phrases, so that long runs of words seldom recur and n-gram
drafting finds about as little to copy as it does in real prose.
"""

from __future__ import annotations

import random
import re
import string

_PHRASES = {
    "who": "the surveyor|a night crew|our electrician|the harbour master|two apprentices|the duty engineer|"
    "a visiting inspector|the storekeeper|one contractor|the council's clerk|a local farmer|the ferry pilot|"
    "several volunteers|the foreman|an insurance assessor|the diving team",
    "did": "inspected|repaired|measured|replaced|cleaned|photographed|tested|drained|repainted|reinforced|"
    "dismantled|adjusted|sealed|moved|examined|fenced off",
    "state": "rusty|new|leaking|northern|spare|cracked|temporary|oldest|flooded|upper|noisy|wooden|main|disused",
    "thing": "pump|sluice gate|footbridge|generator|water tank|crane|boiler|pipeline|signal mast|slipway|"
    "filter|roof|winch|culvert|switchboard|jetty",
    "near": "near|behind|beside|below|opposite|above|outside|beyond",
    "place": "the old mill|the quarry road|the school|the salt marsh|the railway yard|the reservoir|"
    "the fish market|the orchard|the lighthouse|the east dock|the clinic|the sawmill",
    "when": "before dawn|on Monday|after the storm|at low tide|last autumn|during lunch|late on Friday|"
    "in early spring|that evening|once the fog lifted|by midweek|after some delay",
    "cause": "heavy rain|a faulty valve|poor drainage|overnight frost|loose wiring|drifting sand|"
    "holiday traffic|a missing bolt|sea spray|years of neglect|a power cut|tree roots",
    "harm": "weakened|blocked|damaged|shifted|overloaded|stained|exposed|jammed",
    "said": "warned|reported|believed|noted|explained|suspected|confirmed|argued",
    "need": "more timber|a written permit|fresh funding|dry weather|better lighting|another survey|"
    "stronger cable|extra hands|a careful estimate|replacement parts",
    "so": "However|Meanwhile|As a result|Even so|In the end|For now|Apparently|Fortunately",
    "unit": "hours|days|shifts|weeks|visits",
}
# Other places of work, by the phrases in which their notes differ.
_DATA_CENTRE = {
    "who": "the on-call engineer|a network architect|our database team|two interns|the security officer|"
    "a vendor's technician|the release manager|an outside auditor|the help desk|one tester|the night operator",
    "did": "restarted|patched|benchmarked|migrated|isolated|upgraded|cloned|audited|rewired|rolled back|monitored",
    "state": "overheated|primary|standby|legacy|encrypted|idle|misconfigured|virtual|public|slowest|rented|shared",
    "thing": "router|database|load balancer|disk array|firewall|build server|message queue|gateway|backup job|cluster",
    "place": "the billing system|the west rack|the staging network|the mail service|the search index|"
    "the customer portal|the cooling plant|the tape library|the test lab|the warehouse link",
    "cause": "a memory leak|an expired certificate|a traffic spike|clock drift|a bad update|packet loss|"
    "a full disk|a mistyped command|a failed fan|lock contention",
    "harm": "slowed|crashed|corrupted|frozen|disconnected|saturated|degraded|stalled",
    "need": "more memory|a signed change order|new licences|a quiet weekend|better alerts|another load test|"
    "faster storage|a second supplier|clearer runbooks",
}
_HOSPITAL = {
    "who": "the ward sister|a junior doctor|our pharmacist|two porters|the head of radiology|a visiting surgeon|"
    "the hygiene team|one midwife|the night receptionist|a patient's daughter|the lab assistant",
    "did": "sterilised|restocked|calibrated|borrowed|labelled|checked|returned|locked away|ordered|wiped down",
    "state": "portable|sterile|faulty|donated|paediatric|outdated|reserve|heated|digital|smallest|hired|empty",
    "thing": "ventilator|wheelchair|scanner|medicine trolley|incubator|heart monitor|freezer|stretcher|drip stand",
    "place": "the maternity ward|the blood bank|the day surgery|the canteen|the ambulance bay|the eye clinic|"
    "the laundry|the recovery room|the main pharmacy|the children's wing",
    "cause": "a flu outbreak|a late delivery|a burst pipe|rough handling|a flat battery|building dust|"
    "a staff shortage|a wrong label|the heatwave|a software fault",
    "harm": "contaminated|delayed|disabled|dented|spoilt|tied up|worn out|unsettled",
    "need": "more beds|a consultant's signature|agency nurses|fresh linen|proper training|another inspection|"
    "cold storage|a larger lift|an updated rota",
}
OFFICES = ("a town's works office", "a data centre", "a hospital")
_CHOICES = [
    {name: phrases.split("|") for name, phrases in (_PHRASES | own).items()} for own in ({}, _DATA_CENTRE, _HOSPITAL)
]
_SENTENCES = (
    "{when}, {who} {did} the {state} {thing} {near} {place}.",
    "{who} {said} that {cause} had {harm} the {state} {thing}.",
    "{so}, the {thing} {near} {place} needs {need}.",
    "because {cause} {harm} its {thing}, {place} closed for {number} {unit}.",
    "{who} asked for {need} {when}, and then {did} one {state} {thing}.",
    "it took {number} {unit} before {who} {did} that {thing}.",
    "{so}, {who} blamed {cause} rather than any {state} {thing}.",
    "without {need}, no {thing} {near} {place} will last {number} {unit}.",
    "{who} {did} each {thing} {when}, although {cause} made work slow.",
    "a {thing} from {place}, {harm} by {cause}, was {did} {when}.",
)

QUESTIONS = (
    "Explain in detail why the seasons change, and why they are opposite in the two hemispheres.",
    "Write a long story about a baker who finds a map inside a sack of flour.",
    "Describe step by step how to plan a week of cheap, healthy dinners for a family of four.",
    "Compare travelling by train with travelling by car, in a full essay with examples.",
    "Explain at length how vaccines teach the immune system, for a curious teenager.",
    "Write a long letter that persuades a town council to keep its library open on Sundays.",
    "Describe in detail what happens between typing a web address and seeing the page.",
    "Give thorough advice to someone who is about to manage a small team for the first time.",
    "Explain in depth how the printing press changed science, religion and trade.",
    "Write a detailed guide to growing tomatoes on a balcony, from seed to harvest.",
    "Explain thoroughly what inflation is, what causes it and who gains or loses by it.",
    "Tell a long story about two strangers who are snowed in at a mountain station.",
)

_NOUNS = ("order", "sensor", "ticket", "parcel", "invoice", "booking", "reading", "member", "route", "lesson")
_FIELDS = ("price", "weight", "score", "length", "age", "volume", "delay", "rating")
_MORE_NOUNS = (
    *("account", "article", "batch", "camera", "client", "comment", "device", "flight", "guest", "invite", "job"),
    *("loan", "meal", "message", "patient", "payment", "photo", "player", "recipe", "sample", "shift", "song", "trip"),
)
_MORE_FIELDS = (
    *("balance", "cost", "depth", "distance", "duration", "height", "level", "margin", "offset", "priority"),
    *("quantity", "rank", "retries", "size", "speed", "stock", "tax", "votes", "width"),
)
_FUNCTIONS = (
    "def total_$field(items):\n    return sum($noun.$field for $noun in items)",
    "def largest_$noun(items):\n    if not items:\n        raise ValueError('no $noun to choose from')\n"
    "    return max(items, key=lambda entry: entry.$field)",
    "def group_by_$field(items):\n    groups = {}\n    for $noun in items:\n"
    "        groups.setdefault($noun.$field // $number, []).append($noun)\n    return groups",
    "def save_${noun}s(items, path):\n    with open(path, 'w', encoding='utf-8') as out:\n"
    "        for row in items:\n            print(row.name, row.$field, sep=';', file=out)\n    return len(items)",
    "def median_$field(items):\n    values = sorted(each.$field for each in items)\n"
    "    middle, odd = divmod(len(values), 2)\n"
    "    return values[middle] if odd else (values[middle - 1] + values[middle]) / 2",
    "def ${noun}_pages(items, size=$number):\n    start = 0\n    while start < len(items):\n"
    "        yield items[start : start + size]\n        start += size",
    "def unique_${noun}s(items):\n    seen, kept = set(), []\n    for candidate in items:\n"
    "        if candidate.id not in seen:\n            seen.add(candidate.id)\n"
    "            kept.append(candidate)\n    return kept",
    "def find_$noun(items, name):\n    wanted = name.strip().casefold()\n    try:\n"
    "        return next(one for one in items if one.name.casefold() == wanted)\n"
    "    except StopIteration:\n        raise KeyError(f'unknown $noun: {name}') from None",
    "def clamp_$field(items, low=0, high=$number):\n    changed = 0\n    for record in items:\n"
    "        bounded = min(high, max(low, record.$field))\n        changed += bounded != record.$field\n"
    "        record.$field = bounded\n    return changed",
)


def prose(seed: str, chars: int, office: int = 0) -> str:
    """Return maintenance notes of one of the `OFFICES`: whole sentences, at most `chars` long but never empty."""
    chance = random.Random(seed)

    def phrase(slot: re.Match[str]) -> str:
        return str(chance.randint(2, 40)) if slot[1] == "number" else chance.choice(_CHOICES[office][slot[1]])

    parts: list[str] = []
    while True:
        sentence = re.sub(r"\{(\w+)\}", phrase, chance.choice(_SENTENCES))
        chars -= len(sentence) + 1
        if chars < 0 and parts:
            return "".join(parts).strip()
        parts.append(sentence[0].upper() + sentence[1:] + ("\n" if chance.random() < 0.2 else " "))


def code(seed: str, chars: int, *, varied: bool = False) -> str:
    """Return Python functions that each take `items`, about `chars` long.

    If `varied`, their names come from longer lists.
    """
    chance = random.Random(seed)
    nouns, fields = (_NOUNS + _MORE_NOUNS, _FIELDS + _MORE_FIELDS) if varied else (_NOUNS, _FIELDS)
    parts: list[str] = []
    while True:
        for template in chance.sample(_FUNCTIONS, len(_FUNCTIONS)):
            names = {"noun": chance.choice(nouns), "field": chance.choice(fields), "number": chance.randint(5, 95)}
            parts.append(string.Template(template).substitute(names))
            chars -= len(parts[-1])
            if chars <= 0:
                return "\n\n\n".join(parts)


def label(seed: str) -> str:
    """Return a few characters that open a prompt and keep it apart from every other in a prefix cache."""
    return f"{random.Random(seed).randrange(16**5):05x}"


def edit_request(source: str) -> str:
    return (
        f"Rename `items` to `rows` in this code. Reply with the whole code and nothing else.\n```python\n{source}\n```"
    )
