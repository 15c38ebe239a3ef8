"""Boosted trees and linear models, fitted from sums over the clients' rows.

Only `modules.py` needs torch, so that light sites can take part.
"""

TREES, LINEAR, EITHER = "trees", "linear", "trees-or-linear"
TABLE_MODELS = (TREES, LINEAR, EITHER)
TABLE_TASKS = ("classification", "regression")
