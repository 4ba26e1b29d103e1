from tutti.v1.diffusion_pb2 import DrawStart
from tutti_diffusion.engine.picture import Picture
from tutti_diffusion.engine.scheduler import Scheduler


def add(scheduler, steps, count=1, width=64, rows=10):
    request = DrawStart(width=width, height=64, steps=steps)
    pictures = [Picture(request, number, lambda event: None, rows=rows) for number in range(count)]
    scheduler.add(pictures)
    return pictures


def step(scheduler):
    batch = scheduler.next_batch()
    for picture in batch:
        picture.step += 1
        picture.over = picture.step == picture.order.steps
        scheduler.count(picture.rows)
    return batch


def test_a_short_job_runs_at_once_and_alone():
    scheduler = Scheduler(8, 1000)
    long = add(scheduler, 50)
    step(scheduler)
    short = add(scheduler, 4)
    assert [step(scheduler) for _ in range(5)] == [short] * 4 + [long]


def test_short_jobs_do_not_starve_a_long_one():
    scheduler = Scheduler(8, 1000)
    (long,) = add(scheduler, 50)
    for _ in range(25):
        add(scheduler, 4)
        for _ in range(4):
            step(scheduler)
    assert long.over


def test_a_batch_is_of_one_size_and_within_both_limits():
    scheduler = Scheduler(3, 35)
    first, _, _ = add(scheduler, 5), add(scheduler, 5, width=32), add(scheduler, 5, rows=30)
    many = add(scheduler, 5, count=4, rows=11)
    assert step(scheduler) == first + many[:2]
    scheduler = Scheduler(3, 35)
    assert add(scheduler, 5, count=4, rows=1)[:3] == step(scheduler)


def test_a_picture_larger_than_the_limit_runs_alone():
    scheduler = Scheduler(8, 5)
    assert add(scheduler, 2, count=2)[:1] == step(scheduler)


def test_one_picture_does_not_wait_for_all_ten_of_another_request():
    scheduler = Scheduler(1, 1000)
    add(scheduler, 4, count=10)
    (single,) = add(scheduler, 4)
    for _ in range(8):
        step(scheduler)
    assert single.over
