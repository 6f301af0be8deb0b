"""What goes into a bundle: cases to check, and rows to time."""

import functools
import itertools
import random
import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxship
from benchmarks import exporters, linalg, measure, models, traffic
from jaxship.capture.attention import standing_in
from jaxship.core.compare import Tolerance
from jaxship.formats import SavedModel, layout
from tools.conformance import for_gpus, runner, selection
from tools.conformance.case import Arrays, Case
from tools.gpu.bundle import Bundle
from tools.gpu.standalone import under_jax

Entries = Iterator[tuple[str, dict[str, Any]]]

SIZES = {
    "MiniLM": [(1, 16), (64, 128)],
    "Ranker": [(1, 0), (256, 0)],
    "ResNet-18": [(1, 0), (64, 0)],
    "DistilGPT-2": [(1, 16)],
    "BERT-base": [(16, 512)],
    "12 scanned layers": [(1, 0)],
}
"""The rows and tokens that each model is timed at."""
_OPTIONS: dict[str, dict[str, Any]] = {"BERT-base": {"precision": "bfloat16"}}
"""Ours, where they are not the defaults. jax2tf's model is float32 in any case."""
_SMALLER = {"BERT-base": "BERT-tiny"}
"""What stands in for a model on a CPU, which only tries the command."""
_MOST_ON_A_CPU = (2, 16)
_PADDED_SIZE = (1, 20)
_BUCKETS_UNDER_LOAD = {"b": [1, 8, 32], "s": [16, 32]}
_BUCKETS_TO_WARM = {"b": [1], "s": [8, 16, 32]}
_FLOAT32 = Tolerance.of([np.dtype(np.float32)])
_BFLOAT16 = Tolerance.of([np.dtype(jnp.bfloat16)])
_EIGHT_BITS = Tolerance.of([np.dtype(jnp.float8_e4m3fn)])


def sample(count: int, seed: int) -> list[Case]:
    """A quarter are whole programs. A case with a judge of its own cannot be judged with NumPy alone."""
    plain = [case for case in selection.select(seed=seed) if case.invariants is dict and not case.mismatch]
    programs, draw = [case for case in plain if case.suite == "programs"], random.Random(seed)
    chosen = draw.sample(programs, min(count // 4, len(programs)))
    chosen += [case for case in plain if "harnesses" in case.suite][: count - len(chosen)]
    return draw.sample(chosen, len(chosen))


def checks(cases: Iterable[Case], bundle: Bundle) -> Entries:
    for case in cases:
        with jax.enable_x64(case.x64), warnings.catch_warnings(action="ignore"):
            try:
                question = runner.Question(case)
                pairs = list(zip(question.requests, question.answers))
            except Exception:  # JAX itself cannot run it on the CPU.
                continue
            saved = runner.export(question, bundle.target, bundle.path())
            if isinstance(saved, dict):
                yield case.name, saved
                continue
            requests = [bundle.request(*pair, *question.bounds(*pair), question.gpu_slack(pair[0])) for pair in pairs]
            yield case.name, {"model": bundle.model(saved), "requests": requests}


def _request(bundle: Bundle, inputs: Arrays, answer: Any, tight: Tolerance = _FLOAT32, **more: np.ndarray) -> str:
    """Generated tokens are not judged: one near tie changes all that follow."""
    answer = {name: np.asarray(x) for name, x in answer.items()}
    tokens = {name: np.array(np.inf) for name, x in answer.items() if x.dtype.kind in "iu"}
    loose = dict.fromkeys(answer, tight.with_tf32())
    return bundle.request(inputs, answer, dict.fromkeys(answer, tight), loose, tokens, **more)


class Subject:
    """A model of the benchmark, to be exported into a bundle in several ways."""

    def __init__(self, name: str, bundle: Bundle, scratch: Path, *, random_weights: bool) -> None:
        self.sizes = SIZES[name]
        self.options = _OPTIONS.get(name, {})
        if bundle.device == "cpu":
            most_rows, most_tokens = _MOST_ON_A_CPU
            self.sizes = [(min(rows, most_rows), min(tokens, most_tokens)) for rows, tokens in self.sizes]
            name = _SMALLER.get(name, name)
        self.name = name
        self.benchmark = models.benchmark(name)
        self._bundle = bundle
        self._scratch = scratch
        self._weights = models.random_weights(name, scratch) if random_weights else models.weights_file(name, scratch)
        self._model = exporters.jaxship_model(self.benchmark, self._weights)

    def label(self, size: tuple[int, int]) -> str:
        rows, tokens = size
        return f"{self.name} {rows}x{tokens}" if tokens else f"{self.name} {rows}"

    def saved(self, **options: Any) -> SavedModel:
        return SavedModel(jaxship.export(self._model, self._bundle.path(), target=self._bundle.target.name, **options))

    def exported(self, **options: Any) -> dict[str, Any]:
        return self._bundle.model(self.saved(**options))

    def peer(self) -> dict[str, Any]:
        """jax2tf's export, with its best settings."""
        own = self._scratch / self.name
        command = exporters.command("jax2tf", self.name, self._weights, own, self._bundle.device)
        measure.process(["-m", *command], self._scratch)
        path = self._bundle.path()
        if jaxship.check(own, target=self._bundle.target.name):
            shutil.move(own, path)
        else:
            jaxship.retarget(own, path, target=self._bundle.target.name)
        return self._bundle.model(SavedModel(path))

    def request(self, size: tuple[int, int], options: Mapping[str, object]) -> str:
        """A request with JAX's float32 answer, and the bounds for an export with these options."""
        inputs = self.benchmark.request(*size)
        answer = jax.jit(self.benchmark.fn)(jax.tree.map(np.asarray, self._model.params), *inputs.values())
        tolerance = _FLOAT32
        if "precision" in options:
            tolerance = _BFLOAT16
        if "weights_dtype" in options:
            tolerance = _EIGHT_BITS
        return _request(self._bundle, inputs, answer, tolerance)


def latency(name: str, bundle: Bundle, scratch: Path, *, random_weights: bool) -> Entries:
    """Our export, and jax2tf's with its best settings."""
    subject = Subject(name, bundle, scratch, random_weights=random_weights)
    contenders = {"jaxship": subject.exported(**subject.options), "jax2tf": subject.peer()}
    sizes = [*subject.sizes, _PADDED_SIZE] if name == "MiniLM" else subject.sizes
    for size in sizes:
        yield subject.label(size), {"request": subject.request(size, subject.options), "models": contenders}
    if name == "MiniLM":
        yield "MiniLM under load", _under_load(subject, contenders["jax2tf"], bundle)


def _under_load(subject: Subject, peer: dict[str, Any], bundle: Bundle) -> dict[str, Any]:
    """Fewer shapes than on the CPU, since each takes a GPU several seconds to compile."""
    buckets = _BUCKETS_UNDER_LOAD if bundle.device == "gpu" else {"b": [1, 8], "s": [32]}
    saved = {name: subject.saved(buckets=buckets, batching=name == "batched") for name in ("batched", "unbatched")}
    lengths = (7, 16, 25)
    good = [subject.benchmark.request(1, length) for length in lengths]
    unanswered = {
        "warmup": [p.inputs for p in saved["batched"].records(layout.WARMUP)],
        "mixed": traffic.with_bad_neighbours(good),
    }
    return {
        "contenders": {name: bundle.model(each) for name, each in saved.items()} | {"jax2tf": peer},
        "requests": [subject.request((1, length), {}) for length in lengths],
        **{key: [_request(bundle, inputs, {}) for inputs in requests] for key, requests in unanswered.items()},
        **{"clients": traffic.CLIENTS, "seconds": 1, "valid": traffic.VALID},
    }


def after_warmup(subject: Subject, bundle: Bundle) -> dict[str, Any]:
    """A model without queues, whose second round of warmup is there for CUDA graphs alone."""
    saved = subject.saved(buckets=_BUCKETS_TO_WARM, batching=False)
    requests = [_request(bundle, probe.inputs, {}) for probe in saved.records(layout.WARMUP)]
    shapes = len(requests) // 2
    rounds = [requests[:shapes], requests[shapes:]]
    return {"model": bundle.model(saved), "rounds": rounds, "request": subject.request(subject.sizes[0], {})}


def algorithms(bundle: Bundle, width: int) -> Entries:
    """Each beside the same products at default precision, and beside `jax.jit` where the other machine has it."""
    weight = np.random.default_rng(0).standard_normal((width, width), np.float32) / np.float32(width**0.5)
    inputs = {"x": np.ones(width, np.float32)}
    answer = {"y": functools.reduce(np.matmul, [weight] * 4, weight[0])}

    def exported(algorithm: str) -> dict[str, Any]:
        model = jaxship.Model(functools.partial(under_jax.products, algorithm), weight, {"x": f"f32[{width}]"})
        return bundle.model(SavedModel(jaxship.export(model, bundle.path(), target=bundle.target.name)))

    default = exported("default")
    for name in for_gpus.ALGORITHMS:
        rounded = {"BF16_BF16_F32": jnp.bfloat16, "F16_F16_F32": np.float16}.get(name)
        tight = Tolerance.of([np.dtype(rounded)]) if rounded else _FLOAT32
        request = _request(bundle, inputs, answer, tight, weight=weight)
        yield (
            name,
            {
                "request": request,
                "models": {"jaxship": exported(name), "default precision": default},
                "algorithm": name,
            },
        )


def factorizations(bundle: Bundle, shapes: Iterable[tuple[int, ...]]) -> Entries:
    """Beside `jax.jit`, where the other machine has it. Conformance judges them more closely."""
    for shape, name in itertools.product(shapes, linalg.FACTORIZATIONS):
        model, inputs = linalg.model(name, shape), {"x": linalg.matrix(name, shape)}
        saved = SavedModel(jaxship.export(model, bundle.path(), target=bundle.target.name))
        request = _request(bundle, inputs, jax.jit(model.fn)(inputs["x"]), Tolerance(1e-2))
        row = {"request": request, "models": {"jaxship": bundle.model(saved)}, "factored": name}
        yield f"{name} {'x'.join(map(str, shape))}", row


def attention(bundle: Bundle, length: int) -> Entries:
    """Fused over plain: with no bias, and with one that the module has to check for each request."""

    def attend(is_biased: bool, x: Any) -> Any:
        angles = x[:, None, None, None] + jnp.arange(length * 16 * 64.0).reshape(length, 16, 64)
        q = jnp.sin(angles).astype(jnp.bfloat16)
        bias = q[:, None, None, :, 0, 0] if is_biased else None
        return {"y": jax.nn.dot_product_attention(q, q, q, bias, implementation="cudnn").astype(np.float32).max(1)}

    inputs = {"x": np.arange(4, dtype=np.float32)}
    for label, is_biased in (("attention", False), ("attention with a bias", True)):
        model = jaxship.Model(functools.partial(attend, is_biased), inputs={"x": "f32[4]"})
        exported = {}
        for how in ("fused", "portable"):
            result = jaxship.export(model, bundle.path(), target=bundle.target.name, attention=how)
            exported[how] = bundle.model(SavedModel(result))
        with standing_in():
            answer = jax.jit(model.fn)(inputs["x"])
        request = _request(bundle, inputs, answer, _BFLOAT16)
        yield f"{label} 4x{length}x16x64", {"request": request, "models": exported}
