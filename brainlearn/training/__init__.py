"""The trainer, and the pieces that training loops share."""

from brainlearn.training.checkpoints import load_checkpoint, save_checkpoint
from brainlearn.training.history import History
from brainlearn.training.trainer import FINAL, SELECTED, Trainer

__all__ = ["FINAL", "SELECTED", "History", "Trainer", "load_checkpoint", "save_checkpoint"]
