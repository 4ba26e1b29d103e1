"""`tutti serve` beside an earlier release, both on default flags, in turns. Replies are greedy and spoken.

start: from the command to /health's 200, when an earlier start has filled the caches. The time to the first
    audio of a first question is shown too, so that work which is only put off can be seen.
questions: eight spoken questions at once, new in each round, and the median wait for their first audio.
memory: after those questions. The target is for the sum of the processes' peaks. That counts a shared page
    once for each process, so what the processes hold together is shown too.
listeners: the most typed questions at once whose replies all begin within --max-wait, all play at the same
    moment, and have no gap in a player with no buffer. So one who waits in admission is not served.
"""

import argparse
import contextlib
import functools
import itertools
import statistics
import time

from benchmarks.client import SPEECH, TOKENS, Client, prompts_of, said, spoken, spoken_questions
from benchmarks.peers.earlier_tutti import FIRST_RELEASE, earlier_tutti
from benchmarks.report import Table, machine, peak_memory, resident_memory, shown, take_turns
from tests.support.processes import ServerProcess

ROWS = ("start", "questions", "memory", "listeners")
CROWD = 8
# The search for the most listeners ends when the next to try is less than this share above the best.
RESOLUTION = 0.08


def listen(client, questions):
    return client.ask([[said(spoken(wav))] for wav in questions], **SPEECH)


def start_once(start, wav):
    """The seconds until it is ready, and until the first audio of a question that is sent then."""
    with start() as server:
        while server.popen.poll() is None and not ((health := server.health()) and health.is_success):
            time.sleep(0.05)  # `ready` looks too seldom for this.
        client = Client(server)
        return client.start_up, client.start_up + client.ask([[said(spoken(wav))]], 16, **SPEECH)[
            0
        ].first_audio


def compare_starts(table, starters, wav, rounds):
    works = {name: lambda _, start=start: start_once(start, wav) for name, start in starters.items()}
    ours, theirs = (list(zip(*pairs, strict=True)) for pairs in take_turns(works, rounds).values())
    table.add("second start, until ready", ours[0], theirs[0], target=2)
    table.add("second start, until first audio", ours[1], theirs[1])


def compare_questions(table, sides, crowds):
    works = {name: lambda n, side=side: listen(side, crowds[n - 1]) for name, side in sides.items()}
    results = take_turns(works, len(crowds), warm_up=False).values()
    for title, pick, target in (("median", statistics.median, 2), ("longest", max, None)):
        ours, theirs = ([pick(x.first_audio for x in crowd) for crowd in rounds] for rounds in results)
        table.add(f"eight spoken questions: {title} wait for first audio", ours, theirs, target=target)
    ours, theirs = (sum(x.underruns > 0 for crowd in rounds for x in crowd) for rounds in results)
    print(f"| of those {CROWD * len(crowds)} replies, with a gap | {ours} | {theirs} | | | |", flush=True)


def compare_memory(table, sides):
    for title, size, target in (("sum of peaks", peak_memory, 1.5), ("held together", resident_memory, None)):
        ours, theirs = ([size(side.server.popen.pid)] for side in sides.values())
        table.add(f"memory, {title}", ours, theirs, lambda x: f"{x / 1e9:.2f} GB", target)


def playing_at_once(results):
    """The most replies that were playing at one moment. All were asked for at the same time."""
    spans = [(x.first_audio, x.first_audio + x.audio_seconds) for x in results if x.first_audio is not None]
    return max((sum(start <= moment < end for start, end in spans) for moment, _ in spans), default=0)


def are_all_served(results, max_wait):
    if playing_at_once(results) < len(results):
        return False
    return not any(x.error or x.underruns or x.first_audio > max_wait for x in results)


def most_that_pass(passes, first):
    """Grows by half from `first` until a count fails, and then bisects."""
    best, failed, count = 0, None, first
    while count > best * (1 + RESOLUTION):
        best, failed = (count, failed) if passes(count) else (best, count)
        count = (best + failed) // 2 if failed else best + (best + 1) // 2
    return best


def most_listeners(name, side, first, max_wait):
    prompts = prompts_of(TOKENS)

    def trial(count):
        side.server.wait_until_idle()
        start = time.perf_counter()
        results = side.send([[said(x)] for x in itertools.islice(prompts, count)], **SPEECH)
        rate = sum(x.audio_seconds for x in results) / (time.perf_counter() - start)
        is_served, wait = are_all_served(results, max_wait), max(x.first_audio or x.total for x in results)
        cells = (name, count, playing_at_once(results), sum(x.underruns > 0 for x in results), shown(wait))
        print(f"| {' | '.join(map(str, cells))} | {rate:.1f} | {'yes' if is_served else 'no'} |", flush=True)
        return is_served

    return most_that_pass(trial, first)


def compare_listeners(targets, sides, options):
    titles = "asked | playing at once | with a gap | longest wait | speech a second | served"
    print(f"\n| server | {titles} |\n{'|---' * 7}|")
    theirs = most_listeners("the release", sides["the release"], options.listeners, options.max_wait)
    ours = most_listeners("Tutti", sides["Tutti"], 2 * max(theirs, 1), options.max_wait)
    mark = targets.require("listeners", ours >= 2 * max(theirs, 1))
    print(f"\nListeners with no gap: {ours} against {theirs}, and the target is 2×{mark}.")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--release", default=FIRST_RELEASE, help="a git revision, or a folder of source")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 9), metavar="N")
    parser.add_argument("--listeners", type=int, default=CROWD, help="in the release's first trial")
    parser.add_argument("--max-wait", type=float, default=5, help="seconds until a listener's first audio")
    options, questions = parser.parse_args(), spoken_questions()
    serve = functools.partial(ServerProcess, "serve", "--device", "cpu")
    starters = {"Tutti": serve, "the release": functools.partial(serve, **earlier_tutti(options.release))}
    print(machine())
    table, first = Table("the release"), next(questions)
    if "start" in options.rows:
        compare_starts(table, starters, first, options.rounds)
    with contextlib.ExitStack() as stack:
        sides = {}
        for name, start in starters.items() if set(options.rows) - {"start"} else ():
            sides[name] = Client(stack.enter_context(start()))
            listen(sides[name], [first])
        if {"questions", "memory"} & set(options.rows):
            crowds = [list(itertools.islice(questions, CROWD)) for _ in range(options.rounds)]
            compare_questions(table, sides, crowds)
        if "memory" in options.rows:
            compare_memory(table, sides)
        if "listeners" in options.rows:
            compare_listeners(table, sides, options)
    table.finish()


if __name__ == "__main__":
    main()
