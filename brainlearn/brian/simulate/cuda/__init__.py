"""Run them on brian2cuda."""

from brainlearn.brian.simulate.cuda.tools import check_cuda
from brainlearn.brian.simulate.cuda.trials import run_cuda_trials

__all__ = ["check_cuda", "run_cuda_trials"]
