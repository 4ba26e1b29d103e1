"""The system prompt of a reply that the model's own talker speaks.

It is applied to turns and not to messages, so that errors still name the messages as the client sent them.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tutti_thinker.prompt.tokenizer import Turn


@dataclass(frozen=True)
class SpeechPrompt:
    # The system prompt of a conversation that has none.
    default: str = ""
    # Added to the client's own system prompt. Without it, `default` is the only one that the talker speaks
    # behind, and the client's instructions move into the user's turns.
    addition: str = ""

    def apply(self, turns: Sequence[Turn]) -> list[Turn]:
        if not (self.default and turns):
            return list(turns)
        system = Turn("system", [self.default])
        if not self.addition:
            return [system, *_without_system_turns(turns, self.default)]
        if turns[0].role != "system":
            return [system, *turns]
        if _is_blank(turns[0]):  # Many clients send one when the user has written none.
            return [system, *turns[1:]]
        return [_joined("system", [turns[0], Turn("system", [self.addition])]), *turns[1:]]


def _without_system_turns(turns: Sequence[Turn], fixed_prompt: str) -> list[Turn]:
    """Instructions open the user's next turn. If none follows at once, they end the last one, or are one.

    So leading ones go into the first turn, and later ones leave the cached start of the prompt as it is.
    """
    result: list[Turn] = []
    pending: list[Turn] = []
    for turn in itertools.chain(turns, [None]):
        if turn and turn.role == "system":
            # The authors' examples send the fixed prompt themselves.
            parts = [x.replace(fixed_prompt, "") if isinstance(x, str) else x for x in turn.parts]
            if not _is_blank(rest := replace(turn, parts=parts)):
                pending.append(rest)
        elif turn and turn.role == "user":
            result.append(_joined("user", [*pending, turn]))
            pending = []
        else:
            if pending:
                earlier = [result.pop()] if result and result[-1].role == "user" else []
                result.append(_joined("user", [*earlier, *pending]))
            result += [turn] if turn else []
            pending = []
    return result


def _is_blank(turn: Turn) -> bool:
    return not any(isinstance(x, int) or x.strip() for x in turn.parts)


def _joined(role: str, turns: Iterable[Turn]) -> Turn:
    first, *others = turns
    return replace(
        first, role=role, parts=[*first.parts, *(x for turn in others for x in ("\n\n", *turn.parts))]
    )
