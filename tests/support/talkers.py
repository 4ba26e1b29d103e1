"""The Qwen talkers in this process, fed with rows from transformers' thinker and held against its talker."""

import contextlib
import dataclasses
import functools

import torch

from tests.support import qwen_media, qwen_reference
from tests.support.engines import run_to_rest
from tests.support.qwen import reference_model, tiny
from tests.support.qwen_reference import File
from tutti import catalogue, tensors
from tutti.settings import ComputeSettings
from tutti.tensors import POSITIONS, TOKEN_IDS
from tutti.v1.talker_pb2 import TalkStart
from tutti_runtime.backends import select_backend
from tutti_runtime.engine.core import Engine
from tutti_runtime.stage.frames import Rows
from tutti_talker.families.qwen2_5_omni import Qwen25OmniTalker
from tutti_talker.families.qwen3_omni.talker import Qwen3OmniTalker

QWEN2_5, QWEN3 = "qwen2_5_omni", "qwen3_omni_moe"
FAMILIES = {QWEN2_5: Qwen25OmniTalker, QWEN3: Qwen3OmniTalker}
STEPS = 10


def conversation(kind, name):
    def turns(first, second):
        return [("system", ["Be brief."]), ("user", first), ("assistant", ["I see it."]), ("user", second)]

    def video(with_sound, **options):
        return File("video", qwen_media.video(kind, **options), with_sound)

    if name == "text":
        return [("user", ["Say something, and take your time."])]
    if name == "media":
        sound = File("audio", qwen_media.sound(seconds=0.7))
        return turns([File("image", qwen_media.picture()), sound, "Look."], [video(False, frames=7), "Now?"])
    if name == "video with sound":
        return turns([video(True, frames=7), "Look."], ["Now?", video(True, frames=7, seed=1)])
    # So short that its width reaches past the positions of all that follows it.
    assert name == "blink"
    return [("user", [video(True, frames=4, rate=20)])]


@dataclasses.dataclass
class Case:
    """What the thinker sends after the lead rows, and what transformers' greedy talker makes of it."""

    kind: str
    voice: str
    prompt_rows: int
    states: torch.Tensor
    token_ids: torch.Tensor
    positions: torch.Tensor
    talker_inputs: torch.Tensor
    talker_positions: torch.Tensor
    logits: torch.Tensor
    predictor_logits: list
    codes: list


@functools.cache
def case(kind, name="text", voice="ethan", tokens=4):
    model, arguments = reference_model(kind), qwen_reference.inputs(kind, conversation(kind, name))
    thought, talked, logits, predicted = [], [], [], []
    with contextlib.ExitStack() as hooks:

        def watch(module, note):
            hook = module.register_forward_hook(lambda _, __, given, out: note(given, out), with_kwargs=True)
            hooks.enter_context(hook)

        watch(model.thinker, lambda given, out: thought.append((given["input_ids"][0], out.hidden_states)))
        watch(model.talker.model, lambda given, _: talked.append(given))
        watch(model.talker.codec_head, lambda _, out: logits.append(out[0, -1].clone()))
        for head in model.talker.code_predictor.lm_head if kind == QWEN3 else ():
            watch(head, lambda _, out: predicted.append(out[0, -1].clone()))
        codes = qwen_reference.speak(kind, arguments, tokens, STEPS, voice, talker_min_new_tokens=STEPS)
    ids = torch.cat([ids for ids, _ in thought])
    prompt_positions = qwen_reference.positions(kind, arguments).float()
    inputs = len(talked[0]["inputs_embeds"][0]) + STEPS - 1
    return Case(
        kind,
        voice,
        len(prompt_positions),
        _states(model, ids, [torch.cat(layer, 1)[0] for layer in zip(*(x for _, x in thought), strict=True)]),
        ids,
        # A talker must not rely on the positions of the reply's rows.
        torch.cat([prompt_positions, torch.full((tokens, 3), 999.0)]),
        torch.cat([given["inputs_embeds"][0] for given in talked])[:inputs],
        torch.cat([given["position_ids"][-3:, 0].T.float() for given in talked])[:inputs],
        torch.stack(logits[:STEPS]),
        predicted,
        codes,
    )


def _states(model, ids, layers):
    config = model.config.thinker_config
    media = torch.isin(
        ids, torch.tensor([config.audio_token_id, config.image_token_id, config.video_token_id])
    )
    if model.config.model_type == QWEN2_5:
        return layers[-1] + layers[0] * ~media[:, None]
    return torch.where(media[:, None], layers[model.config.talker_config.accept_hidden_layer], layers[0])


def thinker_rows(case, profile, start=0, stop=None):
    """That part of the stream which the talker asks the thinker for."""
    lead = torch.tensor(profile.lead_token_ids)
    embeddings = reference_model(case.kind).thinker.get_input_embeddings()(lead)
    whole = {
        profile.takes[0].name: torch.cat([embeddings, case.states]),
        POSITIONS: torch.cat([torch.zeros(len(lead), 3), case.positions]),
        TOKEN_IDS: torch.cat([lead, case.token_ids]).int()[:, None],
    }
    taken = {spec.name: whole[spec.name][start:stop] for spec in profile.takes}
    return Rows(taken, "", len(lead) + case.prompt_rows, False)


class Watching:
    def __init__(self, *arguments):
        self.logits = []
        super().__init__(*arguments)

    def choose(self, choices, logits):
        self.logits.append(logits[0].clone())
        super().choose(choices, logits)

    def messages(self, kind):
        return [getattr(message, kind) for message in self.outbox if message.HasField(kind)]

    @property
    def codes(self):
        name = self.profile.gives.name
        return [tensors.decode(frame.tensors[name])[0].tolist() for frame in self.messages("frame")]

    @property
    def done(self):
        (done,) = self.messages("done")
        return done


class LocalTalker:
    def __init__(self, kind, backend=None, folder=None, **settings):
        family = FAMILIES[kind]
        backend = backend or select_backend(ComputeSettings(device="cpu", **settings))
        self.network = family.network_type(catalogue.resolve(str(folder or tiny(kind))), backend)
        self.profile = self.network.profile
        self.engine = Engine(self.network, backend, self.network.predictor)
        self._speech_type = type("Watched", (Watching, family.speech_type), {})

    def open(self, voice="", resume=None, **sampling):
        start = TalkStart(voice=voice, sampling=sampling, resume=resume)
        return self._speech_type(start, self.network, self.engine.max_model_len)

    def speech(self, case, resume=None, **sampling):
        """A request that has all of its input. It samples as the case did, unless told otherwise."""
        as_the_case = {"temperature": 0, "ignore_eos": True, "max_tokens": STEPS}
        speech = self.open(case.voice, resume, **as_the_case | sampling)
        speech.receive(thinker_rows(case, self.profile))
        speech.end_input()
        return speech

    def run(self, *speeches):
        run_to_rest(self.engine, *speeches)
        return speeches

    def say(self, case, **options):
        return self.run(self.speech(case, **options))[0]


def assert_as_the_reference(speech, case, first=0):
    assert speech.codes == case.codes[first:]
    logits = torch.stack(speech.logits)
    allowed = logits[0].isfinite()
    assert allowed.sum() > 60
    torch.testing.assert_close(logits[:, allowed], case.logits[first:, allowed], atol=2e-4, rtol=0)
