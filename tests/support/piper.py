"""Piper voices for tests: the original graph as a reference, edited copies, and a stage in this process."""

import contextlib
import json

import grpc
import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from tutti.settings import StageSettings
from tutti_runtime.families.piper.voice import find_voices

MEDIUM, HIGH = "en_US-ljspeech-medium", "en_GB-cori-high"
SPEAKERS = {"ann": 0, "bob": 1, "cy": 2}


class Reference:
    """The whole graph in ONNX Runtime, with its noise off. It also shows the decoder's input."""

    def __init__(self, voice):
        (self.voice,) = find_voices([str(voice)])
        model = onnx.load(self.voice.path)
        model.graph.output.append(onnx.ValueInfoProto(name=decoder_entry(model).input[0]))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def say(self, text, speaker=None):
        """The latent [rows, width] and the samples."""
        from piper.phoneme_ids import phonemes_to_ids

        from tutti_talker.families.piper.phonemes import espeak

        (phonemes,) = espeak().phonemize(self.voice.espeak_voice, text)
        ids = phonemes_to_ids(list("".join(phonemes).strip()), self.voice.phoneme_ids)
        feed = {"input": [ids], "input_lengths": [len(ids)], "scales": np.float32([0, 1, 0])}
        samples, latent = self._session.run(None, feed if speaker is None else feed | {"sid": [speaker]})
        return latent[0].T, samples.ravel()


def decoder_entry(model):
    return next(node for node in model.graph.node if "dec.conv_pre.weight" in node.input)


def edited_voice(folder, name, edit=None, **config):
    """A copy of the medium voice, with `edit` applied to its graph and `config` laid over its own."""
    (voice,) = find_voices([MEDIUM])
    path = folder / f"{name}.onnx"
    if edit is None:
        path.symlink_to(voice.path)
    else:
        model = onnx.load(voice.path)
        edit(model)
        onnx.save(model, path)
    original = json.loads(voice.path.with_suffix(".onnx.json").read_bytes())
    path.with_suffix(".onnx.json").write_text(json.dumps(original | config))
    return path


def trio(folder):
    """A voice of three speakers at 16 kHz."""
    config = {"num_speakers": 3, "speaker_id_map": SPEAKERS, "audio": {"sample_rate": 16000}}
    return edited_voice(folder, "trio", _add_speakers, **config)


def _add_speakers(model):
    """Conditions both halves on `sid`, with the nodes that Piper's exporter uses."""
    graph, random = model.graph, np.random.default_rng(0)
    # With one speaker, the exporter gives the spare name "sid" to a weight.
    next(item for item in graph.initializer if item.name == "sid").name = "weight"
    for node in graph.node:
        node.input[:] = ["weight" if name == "sid" else name for name in node.input]
    shapes = {"emb_g.weight": (3, 8), "flow.cond.weight": (192, 8, 1), "dec.cond.weight": (256, 8, 1)}
    for name, shape in (shapes | {"dec.cond.bias": (256,)}).items():
        graph.initializer.append(numpy_helper.from_array(random.normal(0, 0.2, shape).astype("f4"), name))
    graph.input.append(helper.make_tensor_value_info("sid", onnx.TensorProto.INT64, ["batch"]))
    entry = decoder_entry(model)
    at, latent, output = list(graph.node).index(entry), entry.input[0], entry.output[0]
    entry.input[0], entry.output[0] = "shifted", "pre"
    before = [
        helper.make_node("Gather", ["emb_g.weight", "sid"], ["embedded"]),
        helper.make_node("Constant", [], ["axes"], value=numpy_helper.from_array(np.array([-1]))),
        helper.make_node("Unsqueeze", ["embedded", "axes"], ["g"]),
        helper.make_node("Conv", ["g", "flow.cond.weight"], ["shift"]),
        helper.make_node("Add", [latent, "shift"], ["shifted"]),
    ]
    after = [
        helper.make_node("Conv", ["g", "dec.cond.weight", "dec.cond.bias"], ["cond"]),
        helper.make_node("Add", ["pre", "cond"], [output]),
    ]
    for node in reversed(after):
        graph.node.insert(at + 1, node)
    for node in reversed(before):
        graph.node.insert(at, node)


def loaded(kind, *voices, quantization="none", **settings):
    settings |= {"device": "cpu", "threads": 1, "quantization": quantization}
    stage = kind(StageSettings(voice=tuple(map(str, voices)), **settings))
    stage.prepare()
    return stage


@contextlib.asynccontextmanager
async def channel_to(stage):
    server = grpc.aio.server()
    stage.attach(server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    try:
        async with grpc.aio.insecure_channel(address) as channel:
            yield channel
    finally:
        await server.stop(None)
