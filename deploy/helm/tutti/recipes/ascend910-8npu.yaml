# Eight 910s: two thinkers of two chips each, which Qwen3-Omni needs, two talkers, code2wav and diffusion.
device: ascend910
thinker: {replicas: 2, cards: 2}
talker: {replicas: 2}
