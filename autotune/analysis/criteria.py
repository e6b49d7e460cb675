"""What a verdict requires, and why. How the search spends its time is in `search/policy.py`."""

# ---- Speed. Gains are logs of the deciding objective.

# What each change must earn, so that among ties the fewest changes win. It is about the noise of a steady boot.
CHANGE_PRICE = 0.005
# On a noisy host some useless change always leads, so the price grows by this times the variance between boots:
# to 0.7% where boots differ by 2.5%, and to 7% where they differ by 15%. It stops at LARGE_GAIN.
NOISE_PRICE = 3.0
TIE = 0.01  # within which two settings both lead
CREDIBLE_GAIN = 0.6  # standard deviations by which a rival must lead to be worth a fresh boot: about three to one
# A finalist is tested after each fresh boot, at these one-sided error rates. All together err in 2.5% of studies, as
# one 95% interval does, whenever the study stops. The first get the most, since a short study has no others.
MOST_LOOKS = 20
TAILS = tuple(0.0063 * (1 - look / MOST_LOOKS) for look in range(MOST_LOOKS))
SHOWN_AT = 3.5  # standard errors from none, at which a true gain passes that test about four times in five
FRESH_TEXT_ERROR = 0.022  # that a fresh boot's conversations add to the noise between boots
NOTICED_GAIN = 0.03  # an owner would notice this much, so the recipe is not called the one to keep
LARGE_GAIN = 0.08  # nor is it while a rival's interval allows this much
# On a noisy host the models expect little of any change. A rival that leads by its own boots, and whose interval
# reaches this, is tested all the same.
OPEN_SPEEDUP = 1.25
CLEARLY_WORSE = 0.95  # a figure that falls to this, with an interval that excludes no change, is pointed out
CLEAR_LEAD = 1.02  # for other settings to be named in a cell, besides half the interval's margin
MOST_TRIALS = 100  # that the search's regressions take, the best and the latest, so that their cost stays flat

# ---- Quality. A risk is the chance that the loss is beyond the limit.

SAFE_RISK = 0.05  # the same one in twenty as the intervals; below it settings may lead before they have run the suite
ACCEPTABLE_RISK = 0.2  # one pass of a noisy suite cannot do much better
HOPELESS_RISK = 0.75  # above it settings are dropped, and a baseline is repaired
FEWEST_ITEMS = 8  # from which anything is concluded
MOST_PASSES = 4  # of the suite; the standard error then hardly falls with one more
STOP_MARGIN = 1.25  # a pass is tested again and again as items come in, so stopping it asks more than the interval
RUIN = 50.0  # points: a clear loss even on a suite too short for a useful interval
FINEST_TOLERANCE = 0.25  # of the suite's usual limit: the model of losses is no finer
# One scenario can flip for good on a change in the last digit, so it takes this many ways of asking it.
SAFETY_FAILURES = 3
FAILING_SUITE = 50.0  # points, under which the recipe fails most of the suite

# ---- Replies

STRAY_FLAWS = 1  # broken replies that are put down to chance where the reference shows none
FLAW_SIGNIFICANCE = 0.002  # for flaws that the reference shows too; small, since every trial is tested

# ---- The sensitivity table. Many pairs are tested, so an interaction's whole interval must be beyond:

LEAST_INTERACTION = 0.01
LEAST_INTERACTION_LOSS = 1 / 3  # of the limit on the loss
