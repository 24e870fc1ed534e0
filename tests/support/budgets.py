"""One budget for the tests of a process, which so share its sandboxes."""

from cluster.budget.memory import LEAST_BOUND
from cluster.budget.work import RequestBudget
from cluster.entry.preprocessor import Preprocessor

BUDGET = RequestBudget(LEAST_BOUND)
PREPROCESSOR = Preprocessor(BUDGET)
