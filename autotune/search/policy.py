"""How the search spends its time, and why. What a verdict requires is in `analysis/criteria.py`.

Shares are of the whole budget. A number with no source beside it is a judgement, checked only as part of the whole on
simulated Sparks. "Earns" refers to the table of rules in docs/benchmarks.md.
"""

# ---- Speed probes

# A boot's clock factors settle within one conversation, and its drafts are pooled with its method's. So a probe takes
# about an eighth of a five-minute boot.
PROBE_S, QUICK_PROBE_S = 40.0, 3.0
MOST_BATCHES = 8  # on a fast server, where more would only shrink an error that is already below the boot's
UNDRAFTED_BATCHES = 2  # without drafts there is no luck of the text to average out
OTHER_CELL_SHARE = 0.5  # of the first cell's time
LONGEST_BATCH_S, SHORTEST_BATCH_S = 180.0, 5.0  # beyond the first a probe shortens its replies
PROBE_SHARE = 1 / 20  # the most that one batch may take
# Of the owner's prompts, which cannot be shortened: four of 100,000 tokens, uncached, at 500 tokens/s of prefill.
LONGEST_OWN_BATCH_S = 900.0
SERIOUS_RIVAL = 0.85  # of the best speed-up in a cell, for settings to be measured in all the named cells
MOST_STREAMS = 64  # that a target is tried at, unless the user names more
POSITIONS, QUICK_POSITIONS = 10_000, 1000  # 144 positions scattered fp8 KV over 0.007-0.020; 30,000 gave +-0.0004

# ---- Fresh conversations

FRESH_FROM = 100_000  # the first number of an endless workload that only confirmation uses
TEXT_SPREAD = 0.2  # between two settings on one conversation: both have the 13-16% that an H200 showed
WANTED_DEVIATIONS = 4.0  # that a pair aims to put between the expected gain and none
FEWEST_FRESH, MOST_FRESH, QUICK_FRESH = 6, 48, 4  # conversations in a pair; fewer leave Student's t too wide
FRESH_SHARE_OF_BOOT = 0.5  # the most time for each side of a pair, unless that gives under half the fewest

# ---- Load

SOAK_STREAMS = 4  # the fewest at which public reports of corruption reproduce
SOAK_REPLIES = 48  # so that one broken reply in eight shows twice, 99 times in 100
BURST_REPLIES = 16  # for the reference, and for a leader that may be frail
BURST_FRAILTY = 0.03  # the chance of failing under load from which a leader gets that burst, which earns
SOAK_SHARE, BURST_SHARE = 0.03, 0.01

# ---- The suite

CHEAP_SUITE = 0.35  # of a trial's other costs: such a suite runs wherever it could change the front
STANDARD_SHARE = 0.14  # the most for the standard's first pass: about the 15 minutes of one, in two hours
AT_STAKE = 0.7  # of the time that is left, what an unheard harmful leader wastes; 0.4 and 1 scored alike
STEADY_TURN = 4  # one in so many steady items joins each round, or a close call that went one way would never show
MOST_REPEATS = 2  # boots of one settings only to run more items, or to be timed on a calm host
TIE = 0.01  # in log speed, within which two settings both lead

# ---- The search

SHORTLIST_CLIMBS, MUTANTS, STRANGERS = 2, 80, 60  # how widely a proposal looks; more changed nothing but its cost
RULED_OUT = 0.3  # a chance of surviving under which settings are never booted; at 0.1 one crash came four times
NOTHING_TO_LEARN = 2e-4  # an expected gain, in log speed, that is not worth a boot: a hundredth of its noise
TRADE_OFF_TURN = 3  # every third search trial serves another objective or cell, if there are any
NEAR_COPY = 0.6  # of a trial in flight's lesson, that settings one change away would teach again
ONCE_AFTER = 4  # search trials, both made and still affordable, before a value is booted only for its effect
EDGE_STEP = 2.0  # by which a token count's range grows each time that the best lies at its edge
ASKS, POPULATION, HISTORY = 12, 12, 150  # for Optuna's own samplers: tries, NSGA-II's population, trials shown

# ---- The end

# Trials that a study must afford before it keeps back one, two or three pairs of confirmation boots. Under a time
# budget a boot is better spent on the search, and the time that is left over buys further pairs.
TRIALS_FOR_PAIRS, TIMED_TRIALS_FOR_PAIRS = (6, 10, 16), (5, 36, 72)
WANTED_PAIRS = 3  # where time is left
MOST_PAIRS = 8  # while the interval still allows a large gain
MOST_RESERVED = 0.5  # for confirmation
BASELINE_FAILURES = 2  # after which confirmation is given up
COMPARISON_ROUNDS = 3  # one to introduce the recipes, and two to confirm
RECENT = 30  # trials from which costs are learned
MARGIN = 1.15  # on what a step has cost so far; boots of one recipe differ by about a tenth
