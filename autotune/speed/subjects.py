"""What the shipped workloads ask for. Each number has a request of its own.

A request takes one entry from each of a few lists, by its number. Their lengths have no common factor, so neighbours
share no entry, and no whole request recurs before the product of the lengths.
"""

from __future__ import annotations

from autotune.client import text

_TOPICS = (
    "ocean tides|sourdough bread|the Roman road network|compound interest|bird migration|jazz improvisation|"
    "earthquake-proof buildings|sleep and memory|the Silk Road|beekeeping|public-key encryption|chess openings|"
    "coral reefs|marathon training|the invention of photography|city cycle lanes|volcanic islands|trial by jury|"
    "learning a second language|antibiotic resistance|container shipping|medieval guilds|heat pumps|stage lighting|"
    "forest fires|the metric system|opinion polls|glass blowing|black holes|crop rotation|air traffic control|"
    "Japanese gardens|the first dictionaries|blood donation|river deltas|second-hand markets|satellite navigation|"
    "folk tales|coffee roasting|polar expeditions|recycling plastics|orchestral conducting|desert animals|"
    "old-age pensions|suspension bridges|colour blindness|the Olympic Games|weather forecasting|cave paintings|"
    "renting a first flat|lithium batteries|postal services|mountain rescue|fermented foods|time zones|"
    "film editing|soil erosion|trade unions|training a guide dog|map projections|wooden boat building"
)
_FORMS = (
    "Explain {} in depth|Write a long story that turns on {}|Write a full lecture about {}|"
    "Write a long dialogue in which two friends disagree about {}|Trace in detail how ideas about {} have changed|"
    "Correct, at length, the commonest mistakes that people make about {}|Write a long magazine feature on {}|"
    "Plan a detailed four-week course on {}|Write a long letter that shares your enthusiasm for {}|"
    "Ask and thoroughly answer ten questions about {}|Write the whole script of a radio programme on {}|"
    "Argue at length that schools should teach more about {}|Describe in detail a museum exhibition on {}"
)
_READERS = (
    "a child of ten|a retired engineer|a sceptical journalist|first-year students|a busy mayor|tourists|"
    "someone who is learning English|a novelist doing research|a room of investors|your grandmother|new volunteers"
)
_TWISTS = (
    "Begin with a surprise|Use everyday comparisons|Keep the tone light|Include some figures|End with advice|"
    "Say what is still unknown|Mention what it costs|Bring in another country|Look fifty years ahead|"
    "Give one worked example|Avoid all jargon|Tell of one failure|Be formal|Write in the first person|"
    "Use no lists|Weigh two opposite views|Open with a question"
)

_PROGRAMS = (
    "a rate limiter|a parser for cron schedules|a cache that evicts the least recently used entry|a sudoku solver|"
    "a converter from Markdown tables to CSV|a planner of the shortest route on a metro map|a bank ledger|"
    "a calculator for arithmetic expressions|a spelling corrector|a scheduler of jobs that depend on each other|"
    "a tool that finds duplicate files|a bowling scorer|a booking calendar for meeting rooms|a maze generator|"
    "a Huffman encoder|a line-by-line diff|an order book for a stock exchange|a simulator of three lifts|"
    "a prefix tree for autocompletion|a summariser of web server logs|a pool of database connections|"
    "a chess move validator|a bill splitter for a shared house|a ring buffer for audio samples|a URL router|"
    "an undo history for a text editor|a converter between units of measure|a ranking of poker hands|"
    "a key-value store with a write-ahead log|a template engine|a Bloom filter|a vending machine's controller|"
    "a resolver of version ranges|a league table for football|a tracker of warehouse stock|a matrix class|"
    "a flashcard trainer with spaced repetition"
)
_LANGUAGES = "Python|TypeScript|Go|Rust|Java|C++|JavaScript"
_DEMANDS = (
    "Validate every input|Add unit tests|Make it safe for concurrent use|Give it a command line|"
    "Document each function|Use only the standard library|Report errors clearly|Keep its memory use low|"
    "Let it save its state to a file|Log what it does|Make its limits configurable"
)

_DELIVERABLES = (
    "Write a long report on these notes|Explain at length which risks in these notes matter most|"
    "Draft a detailed letter to the public about these notes|Plan next month's work in detail from these notes|"
    "Write a thorough briefing on these notes for a new colleague|Argue at length for a larger budget from these notes|"
    "Write a long newspaper article from these notes|Review in depth what went wrong in these notes|"
    "Propose, in detail, new rules that follow from these notes|Tell the events in these notes as a long story|"
    "Write a full speech of thanks to the people in these notes"
)


def question(number: int) -> str:
    """Return a short request for long prose."""
    if number < len(text.QUESTIONS):
        return text.QUESTIONS[number]
    task = _pick(_FORMS, number).format(_pick(_TOPICS, number))
    return f"{task}, for {_pick(_READERS, number)}. {_pick(_TWISTS, number)}."


def program(number: int) -> str:
    """Return a request for code that the prompt does not hold."""
    task = f"Write {_pick(_PROGRAMS, number)} in {_pick(_LANGUAGES, number)}"
    return f"{task}. {_pick(_DEMANDS, number)}. Reply with the whole code and nothing else."


def task_on_notes(number: int) -> str:
    """Return what to write about the notes that come before it."""
    return f"{_pick(_DELIVERABLES, number)}, in your own words. {_pick(_TWISTS, number)}."


def _pick(entries: str, number: int) -> str:
    choices = entries.split("|")
    return choices[number % len(choices)]
