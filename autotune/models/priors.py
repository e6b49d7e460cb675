"""The priors of every model, and where each number comes from.

"Owners" are the DGX Spark owners whose figures docs/deciding.md credits. "A guess" has no measurement behind it, and
is wide enough for a few boots to overrule. Spreads are standard deviations; those of times and rates are of the log.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from autotune.space import METHOD, PREFIX_CACHING, TOKENS


@dataclass(frozen=True)
class LogNormal:
    """A positive quantity: its median, and the spread of its log."""

    median: float
    spread: float


@dataclass(frozen=True)
class Prior:
    """The spreads of one regression, in its figure's own unit."""

    effect: float  # of one value of a knob
    noise: float  # between boots
    # Factors on `effect`. A method moves a whole figure most, and a token count's main shape is modelled apart.
    knobs: Mapping[str, float] = field(default_factory=lambda: {METHOD: 2.0, TOKENS: 0.4})


@dataclass(frozen=True)
class TextPrior:
    """How a log figure varies with the text."""

    between: float  # between conversations, alike for all settings
    residual: float  # of one settings on one conversation


# ---- Regressions. Owners report 0.2-0.6% between boots on stacks that repeat themselves, and 1-5% on others.

# Most knobs move a step by under 10% (fp8 KV x0.95-1.03), and another checkpoint by x1.15-1.72. Drafting has its own
# cost curve, which owners' sweeps follow within 4%.
STEP_TIME = Prior(effect=0.04, noise=0.012, knobs={METHOD: 0.7, TOKENS: 0.5, PREFIX_CACHING: 0.5, "model": 6.0})
# Prefill moves more: batched tokens alone gave x0.98 to x2.0. How many tokens are drafted has no bearing on it.
PREFILL_TIME = Prior(
    effect=0.09, noise=0.02, knobs={METHOD: 0.7, TOKENS: 0.05, PREFIX_CACHING: 0.3, "kv_cache_dtype": 0.6, "model": 3.0}
)
# A factor on the effect of a knob that only chooses among these types: float16 gained nothing for any owner.
SAME_WIDTH, SAME_WIDTH_EFFECT = {"auto", "bfloat16", "float16", "half", "bf16", "f16"}, 0.3
# Where no counter shows cache hits, they pass for faster prefill: one owner's TTFT fell from 12.6 to 0.9 s.
UNCOUNTED_CACHE = 8.0
# Any other objective, and the time of a token where the engine does not count its steps. A guess.
WHOLE_FIGURE = Prior(effect=0.06, noise=0.015)
# The sensitivity table leaves each value's own effect free, so these only govern interactions and the least noise.
TABLE = Prior(effect=0.04, noise=0.02)
# For quality it takes the limit on the loss as its unit, and adds little to the noise that the items show themselves.
LEAST_QUALITY_UNIT, QUALITY_NOISE_SHARE = 0.1, 0.1

# The regression learns each variance from the trials; these guesses say where it starts.
VARIANCE_WEIGHT = 1.5  # observations that a prior variance is worth: few, so that one large effect is believed
PAIR_SHARE = 0.12  # an interaction's variance over its two knobs': about a third of their size
REMAINDER_SHARE = 1 / 6  # of `effect`, for what belongs to one settings alone
SURPRISE = 3.0  # a factor on the error of a prediction, where the models have the wrong shape
SCALE_REACH = 0.35  # of a numeric knob's range, over which its values behave alike
METHOD_LIKENESS = 0.7  # the correlation of two speculative methods, which both differ from none

# ---- Noise

BOOT_NOISE = LogNormal(0.013, 0.8)  # spans the owners' range
LEAST_NOISE = 0.003  # no two boots are known to agree more closely, however alike a few happen to be
SLOW_HOST = 0.1  # added for a throttled or disturbed trial; a slow mode cost one owner 10%
# A longer context slows a step a little, and a short prompt is read less efficiently. Guesses.
STEP_ON_TEXT, PREFILL_ON_TEXT = TextPrior(0.03, 0.01), TextPrior(0.1, 0.02)
# Of the accepted tokens. MTP 3 accepted 2.4 a step on new code and 3.0 on edits. Settings that change the numerics
# write other replies, which moved decode speed by 9-18% a prompt for owners and by 13-16% on an H200.
ACCEPTANCE_ON_TEXT, DECODING_ON_TEXT = TextPrior(0.25, 0.18), TextPrior(0.15, 0.1)
GAIN_ON_TEXT = 0.2  # of a log gain itself, between conversations of different shapes, until several show it; a guess
GAIN_MISFIT = 0.025  # of a log gain, for what a turn costs beyond its factors; a guess
DRAFTS_OF_A_BOOT = 0.04  # the error in tokens per step that a search trial's dozen or so turns leave
USUAL_REPLY_TOKENS = 200  # for which the residual of acceptance is given
TEXT_PRIOR_WEIGHT = 3.0  # conversations that each of these priors is worth
DISAGREEMENT = 3.0  # standard errors by which measured turns must differ from an estimate to overrule it

# ---- Drafting

# Owners' sweeps: 0.004-0.017 of a plain step for each token of a block drafter, and 0.09-0.22 for MTP.
TOKEN_COST = LogNormal(0.07, 1.0)
DRAFT_COST = LogNormal(0.15, 0.9)  # of a plain step, whatever the count; a guess

# On real agent contexts DFlash had 0.79-0.83 at the first position, and each next position had 0.8 of the last.
FIRST_ACCEPTANCE, ACCEPTANCE_DECAY = 0.7, 0.78
LOOKUP_FIRST_ACCEPTANCE = 0.3  # n-grams only draft where a reply repeats its prompt; a guess
# Spreads of the accepted tokens per step.
UNTRIED_METHOD, UNTRIED_LOOKUP = 0.45, 0.9  # MTP, DFlash and DSpark spanned x0.8-1.76 on one model
DRAFTER_KNOB = 0.25  # a drafter's own settings; its sampling method gave x1.36
OTHER_KNOB_ON_DRAFTS = 0.025  # any other value, or one settings alone; a guess, which the trials correct
CURVE_SLOPE, UNSEEN_CURVE_SLOPE = 0.06, 0.3  # for each e-fold of the count, with and without positions; guesses
UNSEEN_POSITIONS = 0.4  # of the share that lies beyond the longest draft so far; a guess

# ---- Failures. Nobody has published how often settings fail, so all of these are guesses.


@dataclass(frozen=True)
class FaultPrior:
    """One way to fail."""

    odds: float  # that one untried value fails in this way
    escape: float  # the chance that settings with a true cause pass a boot all the same
    pairs: float = 1.0  # a factor on the odds of causes that need two values
    knobs: Mapping[str, float] = field(default_factory=dict)  # factors on the odds of causes that involve a knob
    same_words: float = 1.0  # the chance that failures with different causes are described alike


BOOT_CRASH = FaultPrior(odds=0.05, escape=0.01, same_words=0.2)
LOAD_CRASH = FaultPrior(odds=0.01, escape=0.4, same_words=0.2)  # a short probe often misses it
FAILED_CHECK = FaultPrior(odds=0.01, escape=0.05)
# Public reports of corruption under overlap involve speculation or the cache. `escape` is for one reply.
CORRUPTION = FaultPrior(odds=0.005, escape=0.85, knobs={METHOD: 4.0, PREFIX_CACHING: 2.0})
# Reports of silently lost cache hits all involve a speculative method.
LOST_HITS = FaultPrior(odds=0.003, escape=0.01, pairs=0.05, knobs={METHOD: 60.0})
# One feature withholds what a suite needs, as speculation does logprobs.
UNSCORABLE = FaultPrior(odds=0.002, escape=0.01, pairs=0.1, knobs={TOKENS: 0.05})
LOST_QUALITY = FaultPrior(odds=0.05, escape=0.1)
LONG_USE = 4  # short boots that a soak or a suite is worth, as a test for crashes under load
UNEXPLAINED = 0.04  # of one value's odds, for a failure that no value or pair explains
UNBLAMED = 1e-4  # a factor on causes that the log does not point to, where it points to some
SOUND_SHARE = 0.15  # a factor on a condition that settings known to be sound meet too
MOST_PAIR_SHARE = 2.5  # pairs over single values: most known failures of the engines need two values together
SCALE_WEIGHTS = (0.1, 0.5, 0.1)  # a numeric knob fails at one value, from some value up, or below some value
OTHER_VALUES_WEIGHT = 0.5  # every value but the sound one fails

# ---- Quality. Settings are harmful if their loss is beyond the limit, and sizes are in units of that limit.

HARM_ODDS, UNEXPLAINED_HARM = 0.03, 0.005  # that one value is harmful, and one settings for no such cause; guesses
# Teacher forcing shows damage to the numerics, so less of that is left unseen. It cannot see speculation or hits.
SEEN_BY_DIVERGENCE = 0.4  # a factor on the odds. At 0.15, simulated harm that it missed was blamed on the drafter
HIDDEN_FROM_DIVERGENCE = (METHOD, TOKENS, PREFIX_CACHING)
# The forum's seven settings differ by 1.6 points (sd), and a wrong parser or dtype loses nearly all. Shares: guesses.
HARM_SIZES = (0.3, 0.7, 1.15, 1.6, 2.2, 3.2, 6.0, 12.0, 25.0)
HARM_SHARES = (0.17, 0.12, 0.13, 0.17, 0.17, 0.10, 0.06, 0.04, 0.04)
# The divergence that goes with one unit of harm. fp8 KV gave 0.011 on an H200, and is widely run with no complaint;
# q4_0 keys gave 0.033 on llama.cpp, and visibly harm a small model.
HARMFUL_DIVERGENCE = LogNormal(0.025, 0.5)
MEANINGLESS_DIVERGENCE = 0.03  # the chance that it says nothing of this suite's score; a guess
SMALL_LOSS_ODDS = 0.5  # times its share: of a loss within the limit, against none
SIZE_SPREAD = 0.25  # of the losses around each size, as a share of it
# Items that are marked pass, partial or fail can all agree by chance, so one imagined half-failure joins their spread.
UNSEEN_FLIP = 50.0
# Nats that one value adds. float16 gave 0.0006 and fp8 KV 0.011; a second boot, or no cache, gave exactly 0.
DIVERGENCE_EFFECTS = {"kv_cache_dtype": 0.015, "dtype": 0.01, "model": 0.03, METHOD: 0.0002, TOKENS: 0.0001}
OTHER_DIVERGENCE_EFFECT = 0.001
DIVERGENCE_NOISE, LEAST_DIVERGENCE = 0.08, 0.0002  # a share of the reading, for effects that do not quite add up

# ---- An earlier study, with `--from`. Guesses.

OLD_GAIN_DRIFT = 0.05  # by which a settings' speed-up may differ on a new image or checkpoint
OLD_FAILURE_HOLDS = 0.8
