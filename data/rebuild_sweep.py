"""Trains the sweep that `SweepLab` opens on, and writes it to sweep.npz beside this file.

python data/rebuild_sweep.py
"""

from pathlib import Path

from tqdm import tqdm

from sparsegrad_lab.labs._shared.workload import CLASSIFIERS, FASHION
from sparsegrad_lab.labs.sweep import stored
from sparsegrad_lab.labs.sweep.experiment import SEEDS, Grid, job

if __name__ == "__main__":
    sweeps = {}
    for name, model in CLASSIFIERS.items():
        trials = sweeps[name] = {}
        for turn in tqdm(list(job(model, FASHION, Grid(), 1, SEEDS).turns()), name):
            trial = turn.run()
            trials.setdefault(trial.policy, []).append(trial)
    stored.write(Path(__file__).with_name(stored.FILE), sweeps)
