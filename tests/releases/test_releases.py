"""What users stored with a release must open in every later one.

Each folder here is one release's. To add the current version's, run this file. Never change one.
"""

import ast
import copy
import io
import json
import tempfile
import zipfile
from functools import partial
from pathlib import Path

import nbformat
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import sparsegrad_lab as sg
from sparsegrad_lab import cli, compat, labs
from sparsegrad_lab.exercises import homework
from sparsegrad_lab.handouts import course

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/states.pt"))
pytestmark = pytest.mark.filterwarnings("ignore:.*exceeds its budget")
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)

POLICY, PUBLISHED = sg.TinyProp(0.1, 0.9, 1), compat.TinyPropParams(0.1, 0.9, 0.9, 2)
IMAGES = 2, 1, 28, 28
LAYERS = {  # how to build each, and its input's shape
    "SparseGradLinear": (lambda: sg.SparseGradLinear(6, 20, policy=POLICY), (3, 6)),
    "SparseGradConv1d": (lambda: sg.SparseGradConv1d(2, 4, 3, policy=POLICY), (3, 2, 7)),
    "SparseGradConv2d": (lambda: sg.SparseGradConv2d(2, 3, 2, policy=POLICY), (3, 2, 4, 4)),
    "GridLinear": (lambda: sg.GridLinear(7, 5, 3, 2), (3, 7)),
    "GridMLP": (lambda: sg.GridMLP(4, 10, 4), (3, 4)),
    "BlockSparseLinear": (
        lambda: sg.BlockSparseLinear(sg.layouts.random(3, 4, 0.5), 2, gated=True),
        (3, 8),
    ),
    "TinyPropLinear": (lambda: compat.TinyPropLinear(6, 20, PUBLISHED, 1), (3, 6)),
    "TinyPropConv1d": (
        lambda: compat.TinyPropConv1d(2, 4, 3, tinyPropParams=PUBLISHED, layer_number=1),
        (3, 2, 7),
    ),
    "TinyPropConv2d": (
        lambda: compat.TinyPropConv2d(2, 3, 2, tinyPropParams=PUBLISHED, layer_number=1),
        (3, 2, 4, 4),
    ),
    "GradCheckpoint_Linear": (
        lambda: compat.GradCheckpoint_Linear(7, 5, {"in_max_segment": 3}),
        (3, 7),
    ),
    "fit_budget": (lambda: sg.fit_budget(sg.models.mlp([4]), torch.ones(IMAGES), 2**30), IMAGES),
    "cnn1d": (sg.models.cnn1d, IMAGES),
    "cnn2d": (sg.models.cnn2d, IMAGES),
    "rnn": (lambda: sg.models.rnn(16, density=0.5, block_size=4), IMAGES),
    "transformer": (lambda: sg.models.transformer(8, 1), IMAGES),
    "decoder": (lambda: sg.models.decoder(16, 8, 1, 6), "ids"),
}


def planned_with_replays(**options):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(8)))
    fitted = sg.fit_budget(model, torch.randn(512, 8), 150_000, **options)
    assert fitted.schedule.forward_calls > len(fitted.bounds)
    return fitted


def planned_at_its_floor(model, example, words):
    with pytest.raises(ValueError, match="budget") as refusal:
        sg.fit_budget(model, example, 1)
    fitted = sg.fit_budget(model, example, refusal.value.smallest)
    assert words in str(fitted.plan), fitted.plan
    return fitted


def planned_decoder():
    ids = torch.randint(512, (32, 16))
    return planned_at_its_floor(
        sg.models.decoder(512, 8, 3, 16), {"ids": ids, "labels": ids}, "tile"
    )


def transposed_projection():
    from transformers.pytorch_utils import Conv1D

    return sparsified(Conv1D(20, 6))


def with_checkpointed_blocks():
    model = sg.models.transformer(8, 1)
    model.block1.forward = partial(sg.checkpoint, model.block1.forward)
    return model


def sparsified(model, pick="top", **options):
    policy = sg.TinyProp(0.1, 0.9, 0.8, pick=pick, decay=0.9)
    return sg.sparsify(model, policy, dense_head=False, **options)


SUBCLASS = nn.modules.linear.NonDynamicallyQuantizableLinear  # its sparse class is made on demand
MODELS = LAYERS | {  # a pickle names classes and attributes, so it has more ways to break
    "mlp": (lambda: sg.models.mlp([4]), IMAGES),
    "dense rnn": (lambda: sg.models.rnn(8), IMAGES),
    "Fixed": (lambda: sg.sparsify(sg.models.cnn1d(), sg.Fixed(0.2)), IMAGES),
    **{
        f"sparsify, {pick}": (lambda pick=pick: sparsified(sg.models.cnn2d(), pick), IMAGES)
        for pick in ("top", "random", "sampled", "shared")
    },
    "sparse_grad": (lambda: sparsified(nn.Linear(6, 20), sparse_grad=True), (3, 6)),
    "sparse subclass": (lambda: sparsified(SUBCLASS(6, 20)), (3, 6)),
    "densify": (lambda: sg.densify(sparsified(nn.Linear(6, 20))), (3, 6)),
    "from_linear": (lambda: sg.BlockSparseLinear.from_linear(nn.Linear(8, 6), 2, 0.5), (3, 8)),
    "fit_budget with replays": (planned_with_replays, (16, 8)),
    "fit_budget for a sum": (lambda: planned_with_replays(loss_fn=torch.sum), (16, 8)),
    "checkpointed blocks": (with_checkpointed_blocks, IMAGES),
    "fit_budget by blocks": (
        lambda: planned_at_its_floor(
            sg.models.transformer(8, 3), torch.randn(16, 1, 28, 28), "replay"
        ),
        IMAGES,
    ),
    "fit_budget with a tiled head": (planned_decoder, "ids"),
    "transposed projection": (transposed_projection, (3, 6)),
}


def output(model, x):
    """With the leaf that stands for the input: ids have no gradient, but their embedding has."""
    if x.is_floating_point():
        return model(x := x.clone().requires_grad_()), x
    return model(x, labels=x)["loss"], model.words.weight


def step(layer, x, g):
    """The input's gradient depends on Y_max, so it shows whether that was restored."""
    y, x = output(layer, x)
    return y.detach(), torch.autograd.grad(y, x, g)[0]


def seeded_step(model, x, g):
    """The output, and every gradient."""
    torch.manual_seed(0)
    y, x = output(model, x)
    grads = torch.autograd.grad(y, [x, *model.parameters()], g)
    return [y.detach(), *(grad.to_dense() for grad in grads)]


def test_there_is_a_release_and_it_covers_every_layer():
    classes = (getattr(sg, name) for name in sg.__all__)
    layers = {c.__name__ for c in classes if isinstance(c, type) and issubclass(c, torch.nn.Module)}
    assert layers <= set(torch.load(HERE / sg.__version__ / "states.pt"))
    assert set(MODELS) == set(torch.load(HERE / sg.__version__ / "models.pt"))


@each_release
def test_state_dicts_load_and_behave_as_they_did(release):
    for name, saved in torch.load(release / "states.pt").items():
        layer = LAYERS[name][0]()
        layer.load_state_dict(saved["state"])
        assert_close(step(layer, saved["x"], saved["g"]), saved["result"], atol=1e-5, rtol=1e-4)


@each_release
def test_pickled_models_open_and_train_as_they_did(release):
    for name, saved in torch.load(release / "models.pt").items():
        model = torch.load(io.BytesIO(saved["pickle"].numpy().tobytes()), weights_only=False)
        assert list(model.state_dict()) == saved["keys"], name
        assert repr(model), name
        for each in (copy.deepcopy(model), model):
            result = seeded_step(each, saved["x"], saved["g"])
            assert_close({name: result}, {name: saved["result"]}, atol=1e-4, rtol=1e-4)


@each_release
def test_pickled_results_open_and_say_what_they_did(release):
    for name, saved in torch.load(release / "results.pt").items():
        result = torch.load(io.BytesIO(saved["pickle"].numpy().tobytes()), weights_only=False)
        assert numbers_in(result) == saved["numbers"], name


def numbers_in(result):
    """Returns a result as plain data, by way of the fields that the manual names."""
    if hasattr(result, "peak_bytes"):
        timeline = [(e.phase, e.layer, e.kind, e.bytes, e.live_bytes) for e in result.timeline]
        live = numbers_in(result.live()) if getattr(result, "lives", None) else None
        return result.saved_bytes, result.peak_bytes, result.flops, timeline, live
    if hasattr(result, "train"):
        return [tuple(score) for score in result.train], result.layers["fc1"].K
    if hasattr(result, "mask"):
        return result.mask.tolist(), result.K.tolist(), result.Y_max
    if isinstance(result, dict):
        return getattr(result, "route", None), {name: g.tolist() for name, g in result.items()}
    return [(x.bytes, x.shape, x.kind, x.layer, x.op, x.waiting) for x in result]


def code_of(file, without=None):
    """Returns the code cells of a notebook's file, less those that have the tag `without`."""
    cells = [cell for cell in json.loads(file)["cells"] if cell["cell_type"] == "code"]
    return ["".join(c["source"]) for c in cells if without not in c["metadata"].get("tags", [])]


@each_release
def test_a_copied_lesson_folder_is_kept_and_its_lessons_open(release, tmp_path):
    with zipfile.ZipFile(release / "lessons.zip") as archive:
        archive.extractall(tmp_path)
    before = {path: path.read_bytes() for path in sorted(tmp_path.iterdir())}
    cli.main(["--copy-only", str(tmp_path)])
    assert {path: path.read_bytes() for path in before} == before
    assert tmp_path / cli.FIRST_LESSON in before
    for path in [path for path in before if path.suffix == ".ipynb"]:
        nbformat.validate(notebook := nbformat.read(path, 4))
        assert not any(cell.get("outputs") for cell in notebook.cells)


def changed_lessons():
    """The released lessons whose code is no longer a current lesson's, which nbval runs."""
    current = [code_of(path.read_bytes()) for path in HERE.parents[1].glob("notebooks/*.ipynb")]
    for release in RELEASES[1:]:  # those of 0.1.0 need an import changed
        for path in zipfile.Path(release / "lessons.zip").iterdir():
            if path.suffix == ".ipynb" and (cells := code_of(path.read_bytes())) not in current:
                yield pytest.param(cells, id=f"{release.name}-{path.name}")


@pytest.mark.parametrize("cells", list(changed_lessons()))
@pytest.mark.slow
def test_a_copied_lesson_still_runs(cells):
    """In this process, where torch is loaded and the labs' results are shared."""
    names = {}
    for cell in cells:
        *statements, last = ast.parse(cell).body
        exec(ast.unparse(statements), names)
        if isinstance(last, ast.Expr):
            repr(eval(ast.unparse(last), names))
        else:
            exec(ast.unparse(last), names)
    assert any(isinstance(value, tuple(labs.ALL)) and value.png for value in names.values())


@pytest.mark.parametrize(
    "archive", sorted(HERE.glob("*/homework.zip")), ids=lambda p: p.parent.name
)
@pytest.mark.slow
def test_a_course_s_model_answers_still_pass_its_tests(archive):
    """An assignment that equals a current one is left to the tests of the homework."""
    files = [file for name, file in course.files(None).items() if name.endswith(".ipynb")]
    current = [code_of(file, without="skip-execution") for file in files]
    folders = list(zipfile.Path(archive, "source/").iterdir())
    assert len(folders) >= 11
    for folder in folders:
        cells = code_of((folder / f"{folder.name}.ipynb").read_bytes(), without="skip-execution")
        if cells not in current:
            exec("\n".join(cells), {})  # a test raises unless its answer passes
    names = {}
    exec(zipfile.Path(archive, "own_exercises.py").read_text(encoding="utf-8"), names)
    homework.require(lambda g, x: torch.where(x > 0, g, 0), names["RELU_BACKWARD"])


def in_use(build, shape):
    """A model that has taken a step, with an input and an output gradient for the next."""
    model, x = build(), torch.randint(16, (3, 6)) if shape == "ids" else torch.randn(shape)
    with torch.no_grad():
        for parameter in model.parameters():  # so that no gate or norm is at its first value
            parameter.add_(0.1 * torch.randn_like(parameter))
    g = torch.randn_like(output(model, x)[0])
    step(model, x, 3 * g)
    return model, x, g


def keep_states(folder):
    states = {}
    for name, how in LAYERS.items():
        layer, x, g = in_use(*how)
        states[name] = {"state": layer.state_dict(), "x": x, "g": g, "result": step(layer, x, g)}
    torch.save(states, folder / "states.pt")


def pickled(value):
    """As a tensor of bytes, so that the file around it opens even if the value does not."""
    torch.save(value, file := io.BytesIO())
    return torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)


def keep_results(folder):
    layer, x = nn.Linear(4, 2), torch.randn(3, 4)
    report = sg.measure(lambda: layer(x).square().sum().backward())
    model = sg.sparsify(sg.models.mlp([8]), POLICY)
    data = torch.utils.data.TensorDataset(torch.rand(IMAGES), torch.tensor([3, 5]))
    with sg.record(model) as records:
        history = sg.fit(model, data, epochs=2, progress=False)
    results = {
        "measure": report,
        "per_sample_grads": sg.per_sample_grads(layer, lambda y, _: y.sum(1), x, torch.ones(3)),
        "fit": history,
        "record": records["fc1"][0],
        **({"live": report.live()} if hasattr(report, "live") else {}),
    }
    stored = {name: {"pickle": pickled(r), "numbers": numbers_in(r)} for name, r in results.items()}
    torch.save(stored, folder / "results.pt")


def keep_models(folder):
    models = {}
    for name, how in MODELS.items():
        model, x, g = in_use(*how)
        models[name] = {
            "pickle": pickled(model),
            "keys": list(model.state_dict()),
            "x": x,
            "g": g,
            "result": seeded_step(model, x, g),
        }
    torch.save(models, folder / "models.pt")


def remove_outputs(path):
    """The pictures are nearly all of a lesson's size, and no test here looks at them."""
    notebook = nbformat.read(path, 4)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = [], None
    nbformat.write(notebook, path)


def keep_notebooks(folder):
    for name, options in {"lessons": [], "homework": ["--homework"]}.items():
        with (
            tempfile.TemporaryDirectory() as copied,
            zipfile.ZipFile(folder / f"{name}.zip", "x", zipfile.ZIP_DEFLATED) as archive,
        ):
            cli.main(["--copy-only", *options, copied])
            for path in sorted(Path(copied).rglob("*")):
                if path.suffix == ".ipynb":
                    remove_outputs(path)
                archive.write(path, path.relative_to(copied))


if __name__ == "__main__":
    (HERE / sg.__version__).mkdir()
    torch.manual_seed(0)
    for keep in (keep_states, keep_models, keep_results, keep_notebooks):
        keep(HERE / sg.__version__)
