"""How many planted faults the rule for row counts catches: python -m benchmarks.portal.alerts"""

import math
import random
from collections import Counter
from datetime import UTC, datetime, timedelta

from apps.alerts.baselines import Load, check_row_count

WORKFLOWS = 200
DAYS = 182
LEARNING_DAYS = 28
FAULT_SHARE = 0.03
FAULTS = {"no_rows": 0.0, "fewer_rows": 0.5, "more_rows": 10.0}
WEEKS = (
    (1, 1, 1, 1, 1, 1, 1),
    (1, 1, 1, 1, 1, 0.3, 0.2),
    (1, 1, 1, 1, 1, 0, 0),
    (3, 1, 1, 1, 0.8, 0.5, 0.1),
)


def simulate(noise: float, workflows: int = WORKFLOWS) -> dict[str, float]:
    """The share of each fault that raised its own kind of alert, and of normal loads that raised any."""
    chance = random.Random(1)
    loads: Counter[str] = Counter()
    alerts: Counter[str] = Counter()
    for number in range(workflows):
        week, size = WEEKS[number % len(WEEKS)], 10 ** chance.uniform(3, 6)
        growth = chance.uniform(-0.001, 0.002)
        history: list[Load] = []
        for day in range(DAYS):
            at = datetime(2026, 1, 5, 2, 30, tzinfo=UTC) + timedelta(days=day)
            rows = size * week[at.weekday()] * math.exp(growth * day + chance.gauss(0, noise))
            is_planted = rows and day >= LEARNING_DAYS and chance.random() < FAULT_SHARE
            fault = chance.choice(list(FAULTS)) if is_planted else "false"
            load = Load(at, round(rows * FAULTS.get(fault, 1)))
            verdict = check_row_count(load, history)
            loads[fault] += 1
            alerts[fault] += bool(verdict and verdict.kind and fault in (verdict.kind, "false"))
            history.insert(0, load)
    return {name: alerts[name] / loads[name] for name in (*FAULTS, "false")}


def main() -> None:
    print("| noise | zero rows | halved | tenfold | false alarms |\n|---|---|---|---|---|")
    for noise in (0.05, 0.1, 0.2, 0.4):
        print(f"| {noise:.0%} | {' | '.join(f'{share:.2%}' for share in simulate(noise).values())} |")


if __name__ == "__main__":
    main()
