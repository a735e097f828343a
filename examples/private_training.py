"""Training with differential privacy (DP-SGD: Abadi et al., 2016), on the bundled Fashion-MNIST:

    pip install opacus
    python examples/private_training.py

Each step draws a random batch, clips each sample's gradient, and adds noise to their sum. Opacus's
accountant turns the noise and the number of steps into epsilon. For private data, draw the batches
and the noise from a cryptographic generator, which torch's is not, and publish only the model.
"""

import torch
import torch.nn.functional as F
from opacus.accountants import RDPAccountant

import sparsegrad_lab as sg

BATCH, MAX_NORM, NOISE, DELTA = 256, 1.0, 1.1, 1e-5


def losses(scores, labels):
    return F.cross_entropy(scores, labels, reduction="none")


def train_privately(model, images, labels, steps, lr=1.0):
    """Trains the model in place, and returns epsilon."""
    optimizer, accountant = torch.optim.SGD(model.parameters(), lr), RDPAccountant()
    rate = min(BATCH / len(images), 1)
    for step in range(steps):
        drawn = torch.rand(len(images)) < rate  # Poisson sampling: each sample tosses its own coin.
        sums = sg.clipped_grads(model, losses, images[drawn], labels[drawn], MAX_NORM)
        for name, total in sums.items():
            noisy = total + NOISE * MAX_NORM * torch.randn_like(total)
            model.get_parameter(name).grad = noisy / BATCH  # The real size would reveal something.
        optimizer.step()
        accountant.step(noise_multiplier=NOISE, sample_rate=rate)
        if step % 50 == 0:  # These two figures have no noise, so epsilon does not cover them.
            clipped = (sums.norms > MAX_NORM).float().mean()
            print(f"step {step}: loss {sums.losses.mean():.2f}, {clipped:.0%} of the batch clipped")
    return accountant.get_epsilon(DELTA)


if __name__ == "__main__":
    (train, test), model = sg.load_dataset("fashion-mnist"), sg.models.cnn2d()
    epsilon = train_privately(model, *train.tensors, steps=200)
    print(f"accuracy {sg.evaluate(model, test).accuracy:.1%}, epsilon {epsilon:.2f}, delta {DELTA}")
