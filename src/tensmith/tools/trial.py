"""One comparison: the whole model first, and then the search for a node to blame."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from tensmith.api.compiling import Compilation
from tensmith.api.options import Options
from tensmith.api.sources import SourceLike
from tensmith.api.targets import opener_on
from tensmith.base.errors import InputError
from tensmith.tools.cases import case_files
from tensmith.tools.differences import Tolerance
from tensmith.tools.dissection import Array, Dissection, plain_name
from tensmith.tools.excerpts import Excerpts, Finding
from tensmith.tools.references import from_onnxruntime, from_saved
from tensmith.tools.report import Comparison, Divergence
from tensmith.tools.search import divergence_across_kernels, first_divergence, kernel_groups


class Trial:
    def __init__(
        self,
        source: SourceLike,
        feeds: Mapping[str, object],
        options: Options,
        threads: int | None,
        tolerance: Tolerance,
        device: str | None = None,
    ) -> None:
        self._model = Dissection(source, feeds, options.shapes)
        self._compilation = Compilation(source, options, threads, opener=opener_on(device))
        codings = (node.attributes.get("coding") for node in self._model.graph.nodes)
        if tolerance.precision == "exact" and any(coding and coding.rounds for coding in codings):
            tolerance = replace(tolerance, precision="fast")
        self._target, self._tolerance = options.target, tolerance
        self._open = partial(opener_on(device), threads=threads)

    def compare(self, against: object) -> Comparison:
        model, named = self._model, against if isinstance(against, str) else None
        if named == "interpreter":
            title, reference = "the interpreter", self._interpreted()
        elif named == "onnxruntime":
            title, reference = "ONNX Runtime", from_onnxruntime(model)
        else:
            title, reference = "the saved tensors", from_saved(model, against)
        results, kernels, failure = self._run_whole()
        outputs = tuple(
            self._tolerance.measure(x, results[x], reference[x]) for x in results if x in reference
        )
        wrong = failure is not None or not all(output.ok for output in outputs)
        excerpts = self._excerpts(reference)
        finding = self._search(excerpts, kernels, wrong)
        if finding and named != "interpreter" and self._has_gaps(finding, reference):
            # Several nodes lie between two saved tensors. The interpreter may tell them apart.
            interpreted = self._interpreted()
            suspect = self._search(self._excerpts(interpreted), kernels, wrong)
            if suspect and suspect.step in finding.steps:
                finding, reference = suspect, interpreted
        if finding is None:
            return Comparison(title, outputs, None, failure, self._target.precision)
        names = tuple(step.name for step in finding.steps)
        difference = replace(finding.difference, tensor=plain_name(finding.difference.tensor))
        divergence = Divergence(finding.step.name, finding.step.proto.op_type, names, difference)
        case = case_files(model, reference, excerpts.varying, finding)
        return Comparison(title, outputs, divergence, failure, self._target.precision, case)

    def _interpreted(self) -> dict[str, Array]:
        names = {*self._model.producers, *self._model.graph.outputs}
        return dict(self._model.interpret([name for name in self._model.values if name in names]))

    def _run_whole(self) -> tuple[dict[str, Array], list[Sequence[str]], str | None]:
        """The outputs, the nodes that each kernel computes, and the error if the run fails."""
        with self._compilation.model() as compiled:
            kernels = [call.nodes for call in compiled._executable.manifest.calls]
            try:
                return dict(zip(self._model.graph.outputs, compiled.run(self._model.feeds))), kernels, None
            except InputError as error:
                return {}, kernels, str(error)

    def _excerpts(self, reference: Mapping[str, Array]) -> Excerpts:
        return Excerpts(self._model, reference, self._tolerance, self._target, self._open)

    def _search(self, excerpts: Excerpts, kernels: list[Sequence[str]], wrong: bool) -> Finding | None:
        groups = kernel_groups(self._model, kernels)
        finding = first_divergence(self._model, excerpts, groups)
        return divergence_across_kernels(self._model, excerpts, groups) if wrong and not finding else finding

    def _has_gaps(self, finding: Finding, reference: Mapping[str, Array]) -> bool:
        return any(name not in reference for step in finding.steps for name in step.outputs)
