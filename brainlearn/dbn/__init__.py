"""Deep belief networks that are trained through the Siegert formula, and run as spikes."""

from brainlearn.dbn.files import load_dbn, save_dbn
from brainlearn.dbn.network import SpikingDBN, build_network
from brainlearn.dbn.neuron import LIF
from brainlearn.dbn.rbm import RBM, ROUNDINGS, Contrastive, Precision
from brainlearn.dbn.scoring import Response, generate, present
from brainlearn.dbn.stack import DBN, default_rules, train_dbn
from brainlearn.dbn.tuning import finetune, mirror_of

__all__ = [
    "DBN",
    "LIF",
    "RBM",
    "ROUNDINGS",
    "Contrastive",
    "Precision",
    "Response",
    "SpikingDBN",
    "build_network",
    "default_rules",
    "finetune",
    "generate",
    "load_dbn",
    "mirror_of",
    "present",
    "save_dbn",
    "train_dbn",
]
