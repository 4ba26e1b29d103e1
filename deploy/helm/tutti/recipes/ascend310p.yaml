# One 310P, for the thinker. It cannot run diffusion. Huawei's CCE calls it huawei.com/ascend-310.
device: ascend310p
talker: {cards: 0}
code2wav: {cards: 0}
diffusion: {cards: 0}
