"""Plan a run on your own arrays, without training."""

from sklearn.datasets import load_digits

import fedmoo_app

digits = load_digits()
plan = fedmoo_app.plan(
    x=digits.images, y=digits.target, num_partitions=40, budget_mb=60, plan_scope="counts"
)

chosen = plan["chosen"]
print(plan["reason"])
print(f"{chosen['megabytes']:.1f} MB, predicted accuracy {chosen['predicted_accuracy']:.3f}")
for warning in plan["warnings"]:
    print(f"Warning: {warning}")
