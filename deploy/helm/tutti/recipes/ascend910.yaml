# Four 910s, one for each stage, and a spare one for updates. Huawei's CCE calls them huawei.com/ascend-1980.
device: ascend910
cards: {spare: true}
