"""For the drop-ins, whose callers cannot be asked to fix a rank or to keep to what a model declares."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from tensmith.api import hub
from tensmith.api.compiling import Compilation
from tensmith.api.input_variants import InputVariants
from tensmith.api.model import Model
from tensmith.api.options import Options, Variant, checked_options
from tensmith.api.sources import Source, SourceLike, file_stamp
from tensmith.base.assumptions import broken_assumption
from tensmith.base.errors import ClosedError, InputError, ModelError, TensmithError, UnsupportedError
from tensmith.base.resources import close_all
from tensmith.frontend.onnx import ModelFile
from tensmith.runtime.out_arrays import UnfitArray

MOST_VARIANTS = 8  # besides the model as declared
_AS_DECLARED = Variant()

Compiler = Callable[[SourceLike, Options, int | None], Model]
Buffers = Mapping[str, Any] | None


def _compiled(source: SourceLike, options: Options, threads: int | None) -> Model:
    return Compilation(source, options, threads).model()


class AnyRankModel:
    """An ONNX model, compiled at once if it declares every rank, and again for feeds which that refuses.

    Every variant checks all that it assumes, so a run just tries one, and looks further only if that fails.
    Only compiling takes the lock.
    """

    def __init__(
        self,
        source: SourceLike,
        sizes: Mapping[str, int] | None = None,
        compiler: Compiler = _compiled,
        **options: Any,
    ) -> None:
        opened, self._compiler = Source(source), compiler
        self._path = opened.path and opened.path.absolute()
        self._stamp = self._path and file_stamp(self._path)
        self._digest = None if self._path or isinstance(source, bytes) else opened.digest()
        file = opened.read()
        self.outline = file.outline
        self._forms: InputVariants | None = (forms := InputVariants(file, sizes or {}))
        self.inputs, self.defaults = forms.inputs, forms.defaults
        named = {size.dim_param for value in self.inputs for size in value.type.tensor_type.shape.dim}
        self._threads = options.pop("threads", None)
        pins = {name: size for name, size in (sizes or {}).items() if name in named}
        self._options = checked_options(pins, options.pop("target", "host"), **options)
        on_hub = isinstance(source, str) and source.startswith(hub.SCHEME)
        self._source = self._path if self._path and not on_hub else source  # the current folder may change
        self._file: ModelFile | None = file
        self._variants: dict[Variant, Model] = {}  # oldest first
        self._needs_constants: set[Variant] = set()
        self._lock = threading.Lock()
        self.compiled = None if forms.unranked else self._compile(_AS_DECLARED)
        self._first_choice = self.compiled

    def run(
        self, feeds: Mapping[str, Any], outputs: Iterable[str] | None = None, out: Buffers = None
    ) -> list[Any]:
        if outputs is not None and type(outputs) is not list and isinstance(outputs, Iterator):
            outputs = list(outputs)  # it may be read twice
        refusal = None
        if (model := self._first_choice) is not None:
            try:
                return model.run(feeds, outputs, out=out)
            except InputError as error:
                if not isinstance(feeds, Mapping) or isinstance(error, UnfitArray):
                    raise
                refusal = model, str(error)
            except ClosedError:  # perhaps only evicted
                pass
        if (forms := self._forms) is None:
            raise ClosedError("the model is closed")
        variant = forms.variant_for(feeds)
        if variant not in self._needs_constants:
            try:
                return self._run_guarded(variant, feeds, outputs, out, refusal)
            except UnsupportedError:
                if not forms.with_constants(variant, feeds).values:
                    raise
                if len(self._needs_constants) > MOST_VARIANTS:
                    self._needs_constants.clear()
                self._needs_constants.add(variant)
        variant = forms.with_constants(variant, feeds)
        constants = dict(variant.values)
        return self._run_guarded(
            variant, {k: v for k, v in feeds.items() if k not in constants}, outputs, out, None
        )

    def _run_guarded(
        self,
        variant: Variant,
        feeds: Mapping[str, Any],
        outputs: Iterable[str] | None,
        out: Buffers,
        refusal: tuple[Model, str] | None,
    ) -> list[Any]:
        """Each guard that fails settles one claim, until a variant runs. `refusal` saves a repeated run."""
        while True:
            model = self.compiled if variant == _AS_DECLARED and self._forms else self._variants.get(variant)
            model = model or self._added(variant)
            if refusal and refusal[0] is model:
                message = refusal[1]
            else:
                try:
                    results = model.run(feeds, outputs, out=out)
                except UnfitArray:
                    raise
                except InputError as error:
                    message = str(error)
                except ClosedError:  # another thread has evicted it, or closed them all
                    continue
                else:
                    if not (variant.shapes or variant.values):  # others also take what the fastest would
                        self._first_choice = model
                    return results
            if (broken := broken_assumption(message)) is None:
                raise InputError(message)
            claim, assumed = broken
            if claim in dict(variant.answers):
                raise UnsupportedError(f"a rank depends on `{claim}`, which changes within one run")
            variant = replace(variant, answers=tuple(sorted((*variant.answers, (claim, not assumed)))))

    def _added(self, variant: Variant) -> Model:
        with self._lock:
            if self._forms is None:
                raise ClosedError("the model is closed")
            if variant not in self._variants:
                if self._digest and Source(self._source).digest() != self._digest:
                    raise TensmithError("these inputs need the model compiled again, but it has changed")
                try:
                    self._variants[variant] = self._compile(variant)
                except ModelError as error:
                    if self.compiled is None:
                        raise
                    raise InputError(f"the model cannot run on these inputs: {error}") from None
                if len(self._variants) > MOST_VARIANTS:
                    self._variants.pop(next(iter(self._variants))).close()
            return self._variants[variant]

    def _compile(self, variant: Variant) -> Model:
        source = self._source
        if self._path and (stamp := file_stamp(self._path)) != self._stamp:
            assert self._file is not None
            if self._file.external_files or (stamp and self._stamp and stamp[0] == self._stamp[0]):
                raise TensmithError(f"these inputs need '{self._path}' compiled again, but it has changed")
            source = self._file.proto  # deleted or replaced, which leaves the mapping of the old file whole
        return self._compiler(source, replace(self._options, variant=variant), self._threads)

    def close(self) -> None:
        with self._lock:
            models = [*self._variants.values(), *filter(None, [self.compiled])]
            self._forms = self._file = None
            self._variants = {}
            close_all(model.close for model in models)
