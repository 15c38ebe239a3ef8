"""The planner. It chooses how to train from measured runs of other jobs, and trains nothing.

`planner.make_plan` answers a `Question` with the help of a `Predictor`:

- `probe/` has the shipped networks, which predict from a probe of the data;
- `paper/` has the paper's method: dataset complexity and regressors;
- `rules.py` chooses the counts of a job that neither can predict;
- `search/` has the genetic algorithm, the designs that it searches, and the goals.
"""
