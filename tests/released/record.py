"""`python -m tests.released.record`, at a release: adds what is offered now to what must keep working."""

import asyncio
import json
from pathlib import Path

from tests.gateway import scripted
from tests.released import commands, python_names, servers

DATA = Path(__file__).parents[1] / "data" / "released"


def recorded(name):
    return json.loads((DATA / f"{name}.json").read_bytes())


def _save(name, entries):
    """One line for each entry, so that a diff shows which ones changed."""
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in sorted(entries.items()))
    (DATA / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


async def _record_gateway():
    async with scripted.gateway(*servers.four_stages()) as gateway:
        _save("routes", await servers.routes(gateway.http))
        _save("gateway_metrics", await servers.gateway_metrics(gateway.http))


if __name__ == "__main__":
    # Names of earlier releases stay, though the manual now gives their new places.
    paths = {*python_names.offered(), *recorded("python")}
    _save("python", {path: python_names.describe(python_names.resolve(path)) for path in paths})
    _save("commands", commands.commands())
    _save("entry_points", commands.entry_points())
    _save("stage_metrics", servers.stage_metrics())
    asyncio.run(_record_gateway())
