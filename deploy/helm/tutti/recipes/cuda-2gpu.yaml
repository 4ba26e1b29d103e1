# Two GPUs on one node: one for the thinker, and one that the other stages share.
device: cuda
singlePod: {cards: 2}
talker: {settings: {TUTTI_DEVICE: "cuda:1"}}
code2wav: {settings: {TUTTI_DEVICE: "cuda:1"}}
diffusion: {settings: {TUTTI_DEVICE: "cuda:1"}}
vision: {cards: 1, settings: {TUTTI_DEVICE: "cuda:1"}}
