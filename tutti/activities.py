"""What a request's time in a stage is spent on, and which part of a reply is its bottleneck."""

from enum import StrEnum

from tutti.v1.gateway_pb2 import ReplyDone
from tutti.v1.stage_pb2 import StageDone

# The values of `ReplyDone.bottleneck`.
BOTTLENECKS = ("admission", "hearing", "thinker", "talker", "code2wav", "client")


class Activity(StrEnum):
    """Each moment counts for exactly one. `StageDone` describes them."""

    HEARING = "hearing"
    WORK = "work"
    QUEUE_WAIT = "queue_wait"
    INPUT_WAIT = "input_wait"
    OUTPUT_WAIT = "output_wait"
    PAUSED = "paused"

    @property
    def field(self) -> str:
        """Its field in `StageDone`."""
        return f"{self}_seconds"


def seconds_spent(done: StageDone) -> dict[Activity, float]:
    return {activity: getattr(done, activity.field) for activity in Activity}


def bottleneck(reply: ReplyDone) -> str:
    """The part that held the reply longest. A stage's queue counts against it, and its neighbours do not."""
    stages = {stage.role: stage.done for stage in reply.stages}
    if any(done.tokens and not done.work_seconds for done in stages.values()):
        return ""  # A stage of an older version does not say how its time was spent.
    held = {role: done.work_seconds + done.queue_wait_seconds for role, done in stages.items()}
    held["hearing"] = sum(done.hearing_seconds for done in stages.values())
    # A pause holds all the stages at once.
    paused = max((done.paused_seconds for done in stages.values()), default=0.0)
    held |= {"admission": reply.admission_wait_seconds + paused, "client": reply.client_wait_seconds}
    return max(held, key=held.__getitem__)
