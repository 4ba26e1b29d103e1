"""What `tutti doctor` prints."""

import itertools
import logging
from collections import Counter
from collections.abc import Iterable

from tutti.errors import SetupError, quoted
from tutti.settings import ComputeSettings
from tutti_runtime.backends import select_backend
from tutti_runtime.doctor import machine, model_fit
from tutti_runtime.doctor.check_runner import run_isolated
from tutti_runtime.doctor.conformance import Outcome
from tutti_runtime.doctor.printing import say, section


def run_doctor(settings: ComputeSettings, check: bool, only: str) -> bool:
    """Prints the report, and returns whether nothing failed."""
    logging.getLogger("tutti_runtime").setLevel(logging.WARNING)
    devices, absent = machine.find_devices()
    section("Software", machine.software())
    section("Devices", [(device.name, device.description) for device in devices] + absent)
    if not check:
        if settings.device != "auto":
            _summary(settings)  # For a missing device, the error says what to install.
        section("Models", model_fit.fit_table(devices))
        for note in model_fit.notes(devices):
            say(note)
        say("\nTo see how a model would divide a card: tutti doctor MODEL [--card-memory GIB]")
        say("To check that a device computes correctly: tutti doctor --check [--device DEVICE]")
        return True
    say(f"Checks of {_summary(settings)}")
    say("The error is the largest difference from the CPU, as a share of what is allowed.", indent=2)
    counts = _report(run_isolated(settings, only))
    if not counts:
        raise SetupError(f"No check has {quoted(only)} in its name. Leave --only out to see them all.")
    say(f"\n{counts['ok']} passed, {counts['failed']} failed, {counts['refused']} refused by design.")
    if counts["failed"]:
        say("Please paste all of this into a bug report. --only NAME runs a check again.")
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
                say(f"{'FAILED' if outcome.status == 'failed' else 'refused':<8} {outcome.name}", indent=2)
                say(outcome.detail, indent=13)
        if errors:
            several = f"{len(errors)} cases" if errors[1:] else ""
            say(f"{'ok':<8} {title:<28} {several:>8}  error {max(errors):4.0%}", indent=2)
    return counts
