"""What `tutti doctor` prints. It is plain text, to be pasted into a bug report."""

import itertools
import logging
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence

from tutti.cli.terminal import harmless
from tutti.errors import SetupError, quoted
from tutti.settings import ComputeSettings
from tutti_runtime.backends import select_backend
from tutti_runtime.doctor import machine, model_fit
from tutti_runtime.doctor.check_runner import run_isolated
from tutti_runtime.doctor.conformance import Outcome

_WIDTH = 100


def run_doctor(settings: ComputeSettings, check: bool, only: str) -> bool:
    """Prints the report, and returns whether nothing failed."""
    logging.getLogger("tutti_runtime").setLevel(logging.WARNING)
    devices, absent = machine.find_devices()
    _section("Software", machine.software())
    _section("Devices", [(device.name, device.description) for device in devices] + absent)
    if not check:
        if settings.device != "auto":
            _summary(settings)  # For a missing device, the error says what to install.
        _section("Models", model_fit.fit_table(devices))
        for note in model_fit.notes(devices):
            _say(note)
        _say("\nTo check that a device computes correctly: tutti doctor --check [--device DEVICE]")
        return True
    _say(f"Checks of {_summary(settings)}")
    _say("The error is the largest difference from the CPU, as a share of what is allowed.", indent=2)
    counts = _report(run_isolated(settings, only))
    if not counts:
        raise SetupError(f"No check has {quoted(only)} in its name. Leave --only out to see them all.")
    _say(f"\n{counts['ok']} passed, {counts['failed']} failed, {counts['refused']} refused by design.")
    if counts["failed"]:
        _say("Please paste all of this into a bug report. --only NAME runs a check again.")
    return not counts["failed"]


def _summary(settings: ComputeSettings) -> str:
    try:
        return select_backend(settings).summary()
    except SetupError:
        raise
    except Exception as error:
        raise SetupError(
            f"The device {quoted(settings.device)} cannot be opened: {error!r}. "
            "Check its driver, or choose another with --device."
        ) from error


def _report(outcomes: Iterable[Outcome]) -> Counter[str]:
    """One line for the cases of an operation that passed, and one for each that did not."""
    counts: Counter[str] = Counter()
    for title, cases in itertools.groupby(outcomes, lambda outcome: outcome.name.partition(":")[0]):
        errors = []
        for outcome in cases:
            counts[outcome.status] += 1
            if outcome.status == "ok":
                errors.append(outcome.error)
            else:
                _say(f"{'FAILED' if outcome.status == 'failed' else 'refused':<8} {outcome.name}", indent=2)
                _say(outcome.detail, indent=13)
        if errors:
            several = f"{len(errors)} cases" if errors[1:] else ""
            _say(f"{'ok':<8} {title:<28} {several:>8}  error {max(errors):4.0%}", indent=2)
    return counts


def _section(title: str, table: Sequence[Sequence[str]]) -> None:
    _say(title)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for *first, last in table:
        lead = "  " + "".join(cell.ljust(width + 2) for cell, width in zip(first, widths, strict=False))
        _print(lead, last)
    _say("")


def _say(text: str, indent: int = 0) -> None:
    for line in text.split("\n"):
        _print(" " * indent, line)


def _print(lead: str, text: str) -> None:
    """Flags and paths are never broken across lines, so they can be copied."""
    lines = textwrap.wrap(text, max(40, _WIDTH - len(lead)), break_long_words=False, break_on_hyphens=False)
    print(harmless(lead + ("\n" + " " * len(lead)).join(lines)), flush=True)
