"""How the search spends its time, and why. What a verdict requires is in `analysis/criteria.py`.

Shares are of the whole budget. A number with no source beside it is a judgement, checked only as part of the whole on
simulated Sparks.
"""

# ---- Speed probes

PROBE_S, QUICK_PROBE_S = 15.0, 3.0  # a boot's prefill and step times settle within one conversation
MOST_BATCHES = 4  # on a fast server, where more would only shrink an error that is already below the boot's
OTHER_CELL_BATCHES = 2
LONGEST_BATCH_S, SHORTEST_BATCH_S = 180.0, 5.0  # beyond the first a probe shortens its replies
PROBE_SHARE = 1 / 20  # the most that one batch may take
# Of the owner's prompts, which cannot be shortened: four of 100,000 tokens, uncached, at 500 tokens/s of prefill.
LONGEST_OWN_BATCH_S = 900.0
SERIOUS_RIVAL = 0.85  # of the best speed-up in a cell, for settings to be measured in all the named cells
MOST_STREAMS = 64  # that a target is tried at, unless the user names more
POSITIONS, QUICK_POSITIONS = 4000, 1000  # the error of fp8 KV's divergence was 5% at 10,000, and falls with the root

# ---- Further conversations

# Streams of a wide batch. Beyond the second, a step slows nearly in proportion, and a conversation gets no cheaper.
WIDTHS = (4, 8)
STREAM_COST = 0.4  # of one conversation's time, for each further stream of a batch
FRESH_SHARE = 0.025  # for a fresh boot. The baseline's first gets half of that, and a promising search a fifth
# Conversations for a fresh boot. With drafts, one is worth an error of about 14%. Without, they show the mean turn.
FRESH_DRAFTED, FRESH_UNDRAFTED, FEWEST_FRESH = 96, 12, 4

# ---- Load

SOAK_STREAMS = 4  # the fewest at which public reports of corruption reproduce
SOAK_REPLIES = 48  # that overlap, for a finalist, so that one broken reply in eight shows twice, 99 times in 100
REFERENCE_REPLIES = 16  # that overlap, for the reference, to show what a sound server does under load
SOAK_SHARE = 0.02

# ---- The suite

SUITE_WIDTH = 16  # the most items at once
CHEAP_SUITE = 0.35  # of a trial's other costs: such a suite runs wherever it could change the front
STANDARD_SHARE = 0.14  # the most for the reference's pass
BASELINE_SHARE = 0.04  # the most for the baseline's pass, where plain settings are the reference
MOST_REPEATS = 2  # boots of one settings only to run more items, or to be timed on a calm host

# ---- The search

SHORTLIST_CLIMBS, MUTANTS, RANDOM_STARTS = 2, 80, 60  # how widely a proposal looks; more changed nothing but its cost
RULED_OUT = 0.15  # a chance of surviving under which settings are never booted, whatever they might gain
# Expected improvements, in log speed, under which confirmation comes first, and under which no boot is worth its time.
# Confirming early leaves time for other settings where a whole family of leaders fails under load.
LITTLE_TO_LEARN, NOTHING_TO_LEARN = 1.5e-3, 2e-4
# The weight that the search gives to being wrong about the shape of the effects grows by this with each trial. A short
# study does better to trust its models, and a long one to test them. One owner's sweep loses 5% without it.
DOUBT, MOST_DOUBT = 0.003, 0.2
TRADE_OFF_TURN = 3  # every third search trial serves another objective or cell, if there are any
NEAR_COPY = 0.6  # of what a trial in flight will show, that settings one change away would show again
ONCE_AFTER = 4  # search trials, both made and still affordable, before a value is booted only for its effect
EDGE_STEP = 2.0  # by which a token count's range grows each time that the best lies at its edge
ASKS, POPULATION = 12, 12  # for Optuna's own samplers: tries for new settings, and NSGA-II's population

# ---- Confirmation

# Trials that a study must afford before it keeps back each further fresh boot. Under a time budget a boot is better
# spent on the search, and the time that is left over buys more.
TRIALS_FOR_FRESH, TIMED_TRIALS_FOR_FRESH = (5, 6, 10, 16), (4, 28, 44, 70)
SHOWING_SHARE = 0.25  # of a study's boots, that is kept for a leader whose small gain needs more of them
WANTED_MARGIN = 1.03  # spare time buys fresh boots until the interval is this narrow
SPARE_FRESH = 5  # the most in a study for precision alone, or for a gain that nobody would notice
MOST_RESERVED = 0.5  # for confirmation
BASELINE_FAILURES = 2  # after which the baseline is not booted again
COMPARISON_ROUNDS = 3  # one to introduce the recipes, and two to confirm
