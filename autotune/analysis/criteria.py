"""What a verdict requires, and why. How the search spends its time is in `search/policy.py`."""

# ---- Speed. Gains are logs of the deciding objective.

# What a change must earn, so that among ties the fewest changes win: this share of one boot's noise, within bounds
# that lie well under the 3% that an owner would notice.
PRICE = (0.5, 0.004, 0.01)
FIRST_RELEASE_PRICE = (0.25, 0.009, 0.015)  # so that its studies keep their leader among near ties
CREDIBLE_GAIN = 0.6  # standard deviations by which a rival must lead to be worth fresh boots: about three to one
# Each attempt is a chance of a false `better`, so after each failed one a rival must lead by this many more.
AFTER_A_REFUTATION = 2.0
# By which a rival must lead before a confirmation under way is abandoned: about a boot's noise. It earns nothing in
# simulation, but the leaders of the first release's unconfirmed studies rest on it.
INCUMBENCY = 0.015
TRIVIAL_GAIN = 1.01  # not worth changing a recipe for
LARGE_GAIN = 1.08  # while the interval allows this much, the recipe is not called the one to keep
NOTICED_GAIN = 1.03  # nor while the estimate is this much, which an owner would notice
DOUBTFUL_PAIRS = 4  # after so many pairs with no verdict, a small gain is given up
CLEARLY_WORSE = 0.95  # a figure that falls to this, with an interval that excludes no change, is pointed out
CLEAR_LEAD = 1.02  # for other settings to be named in a cell, besides half the interval's margin
MOST_TRIALS = 100  # that the search's regressions take, the best and the latest, so that their cost stays flat

# ---- Quality. A risk is the chance that the loss is beyond the limit.

SAFE_RISK = 0.05  # the same one in twenty as the intervals; below it a case is closed
ACCEPTABLE_RISK = 0.2  # one pass of a noisy suite cannot do much better
HOPELESS_RISK = 0.75  # above it settings are dropped, and a baseline is repaired
# The gain that certain harm outweighs when finalists are put in order; the suite comes after. Like INCUMBENCY, it earns
# nothing in simulation, but the first release chose the leaders of its unconfirmed studies with such a price.
RISK_PRICE = 0.15
FEWEST_ITEMS = 8  # from which anything is concluded
MOST_ROUNDS = 5  # of the unsteady items; the standard error then hardly falls with one more
STOP_MARGIN = 1.25  # a pass is tested again and again as items come in, so stopping it asks more than the interval
RUIN = 50.0  # points: a clear loss even on a suite too short for a useful interval
WRECKED = 8  # times the usual limit: a loss that says nothing of which items are close calls
FINEST_TOLERANCE = 0.25  # of the suite's usual limit: beliefs about a loss are no finer
MOST_SCORED = 40  # settings whose scores the beliefs take, the latest first, so that their cost stays flat
# One scenario can flip for good on a change in the last digit, so it takes this many ways of asking it.
SAFETY_FAILURES = 3
FAILING_SUITE = 50.0  # points, under which the recipe fails most of the suite

# ---- Replies

STRAY_FLAWS = 1  # broken replies that are put down to chance where the reference shows none
FLAW_SIGNIFICANCE = 0.002  # for flaws that the reference shows too; small, since every trial is tested

# ---- The sensitivity table. There are many pairs to be lucky in, so an interaction's whole interval must be beyond:

LEAST_INTERACTION = 0.01
LEAST_INTERACTION_LOSS = 1 / 3  # of the limit on the loss
