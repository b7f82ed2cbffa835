"""Print the hash of each test network. Automatic names break ties, so it runs on its own."""

import gc
import json

import brian2 as b2
from language import CORNERS
from networks import NETWORKS

import brainlearn as bl
from brainlearn.recipes.ei_mnist.network import build_network, mirror_of
from brainlearn.recipes.ei_mnist.presets import PRESETS


def structure_of(model):
    return bytes(model.state_dict()["structure"].int().tolist()).hex()


def structure_built_by(build):
    gc.collect()
    b2.seed(1)
    net, train = build()
    return structure_of(bl.mirror(net, train=train, namespace={}))


b2.prefs.codegen.target = "numpy"
hashes = {name: structure_built_by(build) for name, build in (NETWORKS | CORNERS).items()}
for name in "default", "published":
    model = mirror_of(build_network(PRESETS[name], 75), PRESETS[name])
    hashes[f"ei-mnist {name}"] = structure_of(model)
print(json.dumps(hashes, indent=2))
