from autotune.cells import SOAK, all_cells
from autotune.records import ProbeOptions, Workload
from autotune.traffic.recording import common_length
from tests.traffic.support import script


def words(request):
    """Less the label, which differs whatever the text."""
    return " ".join(message["content"] for message in request.messages).partition("] ")[2]


def test_confirmation_gets_text_that_the_search_never_saw():
    mixed = script(Workload("mixed"), context=4096, brevity=1)
    search, confirmation = (
        [words(request) for number in range(start, start + 30) for request in mixed.conversation(number)]
        for start in (0, 100_000)
    )
    assert not set(search) & set(confirmation)
    assert len(set(confirmation)) == len(confirmation)
    assert len(set(search)) == len(search)


def test_most_of_an_agents_turn_is_shared_even_on_a_small_context():
    first, *later = map(words, script(Workload("agent"), context=2048, brevity=2).conversation(3))
    assert len(later) == 2 and all(turn.startswith(first) for turn in later)
    assert len(first) > 0.75 * len(later[-1])


def test_the_soak_shares_a_prefix_within_a_batch():
    soak = script(SOAK, streams=4, brevity=1)
    texts = [words(soak.conversation(number)[0]) for number in range(5)]
    assert common_length(list(texts[0]), list(texts[3])) > 0.9 * len(texts[0]) and len(set(texts)) == 5
    assert common_length(list(texts[0]), list(texts[4])) < 100


def test_temperature_applies_to_every_shipped_request():
    assert {request.body["temperature"] for request in script(Workload("mixed"), temperature=0.6).conversation(0)} == {
        0.6
    }


def test_spark_arenas_profile_times_what_follows_a_cached_depth():
    cells = all_cells(ProbeOptions((Workload("spark-arena"),)))
    assert (len(cells), cells[-1].concurrency, cells[-1].depth) == (28, 10, 100_000)
    primer, request = script(Workload("spark-arena"), depth=4096).conversation(0)
    assert (primer.timed, primer.messages[0]) == (False, request.messages[0])
    assert (request.max_tokens, request.fields) == (128, {"min_tokens": 128, "ignore_eos": True})
