"""A row's technique as a short training step, for the learner to paste into their own program.

The recipe changes copies of any model, so that the lab can measure them. This is the same change
as one would write it by hand, for the one model at hand. The tests measure it against its row.
"""

import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader

from sparsegrad_lab.labs._shared import recipe as shared
from sparsegrad_lab.labs._shared.calls import Yours, call
from sparsegrad_lab.labs._shared.results import Settings
from sparsegrad_lab.labs._shared.script import completed
from sparsegrad_lab.labs._shared.workload import Workload
from sparsegrad_lab.labs.model import recipe

LOSS, BACKWARD = "loss = loss_fn(FORWARD, targets)", "loss.backward()"
PLAIN = f"{LOSS}\n{BACKWARD}"
# In a change, these stand for lines that are only known once the lab has made its changed copy.
BUDGET, FREEZING = "budget = ...", "trained = ..."
MAKE_DENSE = """
for parameter in model.parameters():
    if parameter.grad is not None:
        parameter.grad = parameter.grad.to_dense()  # Adam takes no sparse gradients"""


def _listed(left: str, names: Iterable[str], right: str) -> str:
    """Returns the names in quotes between `left` and `right`, on as many lines as they need."""
    lines = [left]
    for name in names:
        if len(lines[-1]) + len(name) > 90:
            lines.append(" " * len(left))
        lines[-1] += f"{name!r}, "
    return "\n".join(map(str.rstrip, lines)) + right


def inside(context: str) -> str:
    """Returns the lines of a step whose forward pass runs inside this context."""
    return f"with {context}:\n    {LOSS}\n{BACKWARD}"


def for_each(names: Iterable[str], *lines: str) -> str:
    """Returns a loop that runs the lines with each of the named modules as `layer`."""
    head = _listed("for name in [", names, "]:").replace(",]:", "]:")
    return "\n    ".join([head, "layer = model.get_submodule(name)", *lines])


def freezing(frozen: nn.Module) -> str:
    """Returns the lines that freeze the parameters which are frozen in this copy of the model."""
    learns = {name: p.requires_grad for name, p in frozen.named_parameters()}

    def widest(name: str) -> str:
        """Returns the shortest prefix of the name under which every parameter is trained."""
        starts = [name[: i + 1] for i, letter in enumerate(name) if letter == "."]
        return next((s for s in starts if all(learns[n] for n in learns if n.startswith(s))), name)

    starts = tuple(dict.fromkeys(widest(name) for name in learns if learns[name]))
    return (
        _listed("trained = (", starts, ")")
        + "\nfor name, parameter in model.named_parameters():"
        + "\n    if not name.startswith(trained):\n        parameter.requires_grad_(False)"
    )


def training_step(work: Workload, settings: Settings, change: str, passes: str) -> str:
    """Returns code that makes the `change` once, and defines a step that runs the `passes`."""
    model, batch, loss_fn = work[settings.model]
    yours = [each.name for each in call(print, model, batch, loss_fn).leaves(Yours)]
    inputs, forward = batch.run()[0], "forward(model, inputs)"
    if isinstance(inputs, Tensor | Mapping):
        forward = "model(inputs)" if isinstance(inputs, Tensor) else "model(**inputs)"
    lines = [f"# These names are yours: {', '.join(yours)}."] * bool(yours)
    if "model" not in yours:
        lines.append(f"model = sg.models.{model.args[0].__name__}()")  # type: ignore[union-attr]
    elif change:
        lines.append("# This code changes your model. Run it once, on a model that is unchanged.")
    lines.append(f"inputs, targets = {_example(work, settings.batch_size)}")
    if work.own_batch and settings.batch_size != work.samples:
        lines.append(f"inputs, targets = resized((inputs, targets), {settings.batch_size})")
    if model.name == "shaped":
        lines.append(f"with torch.no_grad():\n    {forward}  # gives the lazy layers their shapes")
    if any(getattr(layer, "sparse", None) is True for layer in model.run().modules()):
        passes += MAKE_DENSE
    make: Any = shared.OPTIMIZERS.get(settings.optimizer, shared.OPTIMIZERS["SGD"])
    options = ", ".join(f"{name}={value}" for name, value in make.keywords.items())
    optimizer = f"optimizer = torch.optim.{make.func.__name__}(model.parameters(), {options})"
    body = f"optimizer.zero_grad()\n{passes}\noptimizer.step()\nreturn loss.detach()"
    text = "\n".join(
        [
            *lines,
            *change.splitlines(),
            f"{optimizer}  # choose your own learning rate\n\n",
            "def train_step(inputs, targets):",
            '    """Trains the model on one batch, and returns the loss."""',
            textwrap.indent(body.replace("FORWARD", forward), "    "),
        ]
    )
    known = {} if "loss_fn" in yours else {"loss_fn": loss_fn}
    return completed(text, recipe, shared, **known)


def _example(work: Workload, samples: int) -> str:
    """Returns an expression for one batch, as a pair of inputs and targets."""
    if not work.own_batch:
        return f'sg.load_dataset("fashion-mnist")[0][:{samples}]'
    (given,) = call(print, work.batch).leaves(Yours)
    if given.name == "batch":
        return "batch" if given is work.batch else "batch, None"
    loader = "data" if isinstance(given.value, DataLoader) else f"DataLoader(data, {work.samples})"
    return f"split(next(iter({loader})))"
