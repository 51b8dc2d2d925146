"""`InferenceSession`."""

import json
import os
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onnx import helper

from tensmith.api.any_rank import AnyRankModel
from tensmith.api.sources import SourceLike
from tensmith.base.errors import InputError, TensmithError
from tensmith.base.files import atomic_write
from tensmith.base.resources import Closeable
from tensmith.ort.descriptions import ModelMetadata, NodeArg, tensor_type_text
from tensmith.ort.options import CPU_PROVIDER, RunOptions, SessionOptions
from tensmith.ort.values import IOBinding, OrtValue

Providers = Sequence[str | tuple[str, Mapping[str, Any]]] | None
Names = Sequence[str] | None
Feeds = Mapping[str, object]


class InferenceSession(Closeable):
    def __init__(
        self,
        path_or_bytes: SourceLike,
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: object = None,
        **kwargs: object,
    ) -> None:
        self._options = options = sess_options or SessionOptions()
        self.set_providers(providers)
        if options.optimized_model_filepath:
            warnings.warn("optimized_model_filepath is not written: Tensmith has a cache", stacklevel=2)
        self._started_ns = time.time_ns()
        self._runs: list[dict[str, object]] | None = [] if options.enable_profiling else None
        self._model = AnyRankModel(
            path_or_bytes, options._sizes, threads=options.intra_op_num_threads or None
        )

    def run(self, output_names: Names, input_feed: Feeds, run_options: RunOptions | None = None) -> list[Any]:
        if run_options is not None and run_options.terminate:
            raise TensmithError("the run was not started, since RunOptions.terminate is set")
        if not isinstance(input_feed, Mapping):
            raise InputError(f"input_feed must map names to arrays, but is a {type(input_feed).__name__}")
        feeds = {name: x.numpy() if isinstance(x, OrtValue) else x for name, x in input_feed.items()}
        start = time.time_ns()
        results = self._model.run(feeds, output_names or None)
        if (runs := self._runs) is not None:
            times = {"ts": (start - self._started_ns) // 1000, "dur": (time.time_ns() - start) // 1000}
            place = {"pid": os.getpid(), "tid": threading.get_native_id()}
            runs.append({"cat": "Session", "name": "model_run", "ph": "X", "args": {}, **times, **place})
        return results

    def run_with_ort_values(
        self, output_names: Names, input_dict_ort_values: Feeds, run_options: RunOptions | None = None
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Names,
        input_feed: Feeds,
        callback: Callable[[list[Any], Any, str], object],
        user_data: object,
        run_options: RunOptions | None = None,
    ) -> None:
        """Call `callback(results, user_data, error)` from another thread. `error` is empty on success."""

        def work(feeds: Feeds) -> None:
            try:
                results, message = self.run(output_names, feeds, run_options), ""
            except TensmithError as error:
                results, message = [], str(error)
            callback(results, user_data, message)

        threading.Thread(target=work, args=(dict(input_feed),)).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if not iobinding._buffers:
            raise InputError("no output is bound")
        iobinding._deliver(self.run(list(iobinding._buffers), iobinding._inputs, run_options))

    def get_inputs(self) -> list[NodeArg]:
        return [self._pinned(NodeArg._declared(value)) for value in self._model.inputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(
            map(NodeArg._declared, self._model.defaults if self._model.outline.ir_version >= 4 else ())
        )

    def get_outputs(self) -> list[NodeArg]:
        """As declared, or else as compiled."""
        found = {info.name: info for info in self._model.compiled.outputs} if self._model.compiled else {}
        outputs = []
        for value in self._model.outline.graph.output:
            is_tensor = value.type.WhichOneof("value") in (None, "tensor_type")
            if is_tensor and not value.type.tensor_type.HasField("shape") and (info := found.get(value.name)):
                text = tensor_type_text(helper.np_dtype_to_tensor_dtype(info.dtype))
                outputs.append(NodeArg(value.name, text, list(info.shape or ())))
            else:
                outputs.append(self._pinned(NodeArg._declared(value)))
        return outputs

    def _pinned(self, value: NodeArg) -> NodeArg:
        sizes = [self._options._sizes.get(n, n) if isinstance(n, str) else n for n in value.shape]
        return NodeArg(value.name, value.type, sizes)

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata._of(self._model.outline)

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [CPU_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU_PROVIDER: {}}

    def set_providers(self, providers: Providers = None, provider_options: object = None) -> None:
        """Like ONNX Runtime, it warns of a provider that it lacks, and uses the CPU."""
        for provider in [providers] if isinstance(providers, str) else providers or ():
            if (name := provider if isinstance(provider, str) else provider[0]) != CPU_PROVIDER:
                warnings.warn(f"the provider {name!r} is not available; using {CPU_PROVIDER}", stacklevel=2)

    def disable_fallback(self) -> None:
        """There is no other provider to fall back on."""

    enable_fallback = disable_fallback

    def get_profiling_start_time_ns(self) -> int:
        return self._started_ns

    def end_profiling(self) -> str:
        """Write a trace with an event for each run, and give its path, or "" if profiling is off."""
        runs, self._runs = self._runs, None
        if runs is None:
            return ""
        path = f"{self._options.profile_file_prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}.json"
        with atomic_write(path) as file:
            file.write(json.dumps(runs).encode())
        return path

    def close(self) -> None:
        """Free the model now. ONNX Runtime has no such method."""
        self._model.close()
