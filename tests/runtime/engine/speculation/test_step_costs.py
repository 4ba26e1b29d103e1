from collections import Counter

from tutti_runtime.engine.speculation.step_costs import StepCosts


def choices(costs, seconds, steps):
    """How often each number of rows is drafted, if each is accepted with a chance of 0.6."""
    counts = Counter()
    for step in range(steps):
        estimates = costs.estimates(1, 4) or [1]
        drafted = max(range(len(estimates)), key=lambda n: (1 + 0.6 * n) / estimates[n])
        costs.add(1, drafted, seconds[drafted] * (20 if step % 17 == 3 else 1))
        counts[drafted] += 1
    return counts


def test_it_follows_the_machine_and_is_not_misled_by_slow_steps():
    costs = StepCosts()
    assert choices(costs, [1, 1.05, 1.1, 2, 2.5], 500)[2] > 450
    assert choices(costs, [1, 2, 3, 4, 5], 1000)[0] > 850
    choices(costs, [1, 1, 1, 1, 1], 1200)
    assert choices(costs, [1, 1, 1, 1, 1], 500)[4] > 450


def test_when_other_work_ends_every_size_is_measured_again():
    costs = StepCosts()
    assert choices(costs, [3, 6, 9, 12, 15], 100)[0] > 85
    assert choices(costs, [1, 1, 1, 1, 1], 100)[4] > 85
