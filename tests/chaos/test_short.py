"""A short run of `make chaos`."""

import pytest

from tests.chaos.fleet import Fleet
from tests.chaos.run import Run


@pytest.mark.slow
async def test_each_stage_is_lost_under_load_and_no_request_fails(compact):
    faults = {4: ("thinker", "kill"), 12: ("code2wav", "kill"), 20: ("talker", "freeze")}
    with Fleet(borrowed=compact) as fleet:
        fleet.start()
        report = await Run(fleet, seed=0, variants=1).run(50, faults)
    assert not report.problems, str(report)
    assert report.outcomes["right"] >= 40
    assert report.outcomes["dropped by the client"]
    assert any(report.moves.values()), str(report)
