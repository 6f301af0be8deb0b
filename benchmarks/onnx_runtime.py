"""MiniLM beside ONNX Runtime on its published ONNX file, and where the time of a small request goes."""

import functools
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

import jaxship
from benchmarks import exporters, measure, models
from examples.minilm import LAYERS
from jaxship.formats import SavedModel
from jaxship.runtime.process import Session, TensorFlow
from tools.docs import table

_REPOSITORY = "Xenova/all-MiniLM-L6-v2"
_SIZES = ((1, 16), (8, 128))
# Its threads spin for a while after their work, which would be taken from the next contender.
_SPINNING_SECONDS = 0.1


def sections(setup: measure.Setup) -> dict[str, str]:
    """Our warm latency over ONNX Runtime's, and our smallest request by kind of work."""
    import onnxruntime
    from huggingface_hub import hf_hub_download

    peer = onnxruntime.InferenceSession(hf_hub_download(_REPOSITORY, "onnx/model.onnx"))
    benchmark = models.benchmark("MiniLM")
    model = exporters.jaxship_model(benchmark, models.weights_file("MiniLM", setup.scratch))
    compared = []
    profiles = []
    for target in dict.fromkeys([setup.targets[0], setup.targets[-1]]):
        with setup.runtime(target).start() as process:
            session, saved = _served(model, process, target, setup)
            cells = []
            for size in _SIZES:
                request = benchmark.request(*size)
                _require_same_answer(session.call(saved.meta.signature_def["serving_default"], request), peer, request)
                calls = {
                    "ours": measure.timer(session, saved, request),
                    "peer": functools.partial(_time_peer, peer, request),
                }
                found = measure.in_turns(calls, setup.seconds)
                ratio = found["ours"] / found["peer"]
                cells.append(f"{1000 * found['ours']:.1f} / {1000 * found['peer']:.1f} ms, {ratio:.2f}")
            compared.append([target, *cells])
            profiles.append([target, *_profile(model, (session, saved), process, target, setup)])
    sizes = [f"{rows}x{tokens}: ours / ONNX Runtime {onnxruntime.__version__}, ratio" for rows, tokens in _SIZES]
    kinds = ["Target", "The call itself", "Products with weights", "Attention, norms, GELU and lookups"]
    return {"onnx": table(["Target", *sizes], compared), "profile": table(kinds, profiles)}


def _served(model: jaxship.Model, process: TensorFlow, target: str, setup: measure.Setup) -> tuple[Session, SavedModel]:
    saved = SavedModel(jaxship.export(model, setup.scratch / model.fn.__name__, target=target))
    return process.load(saved.folder), saved


def _feeds(request: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    ids = request["ids"].astype(np.int64)
    return {"input_ids": ids, "attention_mask": request["mask"].astype(np.int64), "token_type_ids": np.zeros_like(ids)}


def _time_peer(peer: Any, request: Mapping[str, np.ndarray], repeat: int) -> list[float]:
    feeds = _feeds(request)
    times = []
    for _ in range(repeat):
        started = time.perf_counter()
        peer.run(None, feeds)
        times.append(time.perf_counter() - started)
    time.sleep(_SPINNING_SECONDS)
    return times


def _require_same_answer(ours: Mapping[str, np.ndarray], peer: Any, request: Mapping[str, np.ndarray]) -> None:
    """The ONNX file ends before the pooling, which is therefore not in its time."""
    (tokens,) = peer.run(None, _feeds(request))
    pooled = tokens.mean(1)
    np.testing.assert_allclose(ours["embedding"], pooled / np.linalg.norm(pooled, axis=1, keepdims=True), atol=1e-4)


def _profile(
    model: jaxship.Model, whole: tuple[Session, SavedModel], process: TensorFlow, target: str, setup: measure.Setup
) -> list[str]:
    """What each kind of work adds, from models that leave the later kinds out."""
    request = models.benchmark("MiniLM").request(*_SIZES[0])
    calls = {}
    for fn in (_only_the_call, _only_the_products):
        part = jaxship.Model(fn, model.params, model.inputs, model.constraints)
        calls[fn.__name__] = measure.timer(*_served(part, process, target, setup), request)
    calls["whole"] = measure.timer(*whole, request)
    totals = list(measure.in_turns(calls, setup.seconds).values())
    return [f"{1000 * added:.2f} ms, {added / totals[-1]:.0%}" for added in np.diff(totals, prepend=0)]


def _only_the_call(params: Mapping[str, Any], ids: Any, mask: Any) -> Any:
    return ids * mask


def _only_the_products(params: Mapping[str, Any], ids: Any, mask: Any) -> Any:
    x = params["embeddings.word_embeddings.weight"][ids * mask]
    for index in range(LAYERS):
        layer = f"encoder.layer.{index}"
        x = sum(x @ params[f"{layer}.attention.self.{part}.weight"].T for part in ("query", "key", "value"))
        for part in ("attention.output", "intermediate", "output"):
            x = x @ params[f"{layer}.{part}.dense.weight"].T
    return x
