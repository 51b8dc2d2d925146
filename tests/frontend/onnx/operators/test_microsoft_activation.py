import pytest

from tensmith.base.errors import ModelError, UnsupportedError
from tests.frontend.onnx.models import imported
from tests.frontend.onnx.operators.oracle import check, model_of

MS = "com.microsoft"


def test_a_fused_convolution_adds_and_then_activates():
    conv = f"{MS}.FusedConv<pads=[1,1], group=2"
    check(
        17,
        "float[1,4,5] x, float[4,2,3] w, float[4] b",
        f"""y1 = {conv}, activation="Clip", activation_params=[-0.5, 2.0]>(x, w, b, x)
        y2 = {conv}, activation="HardSigmoid", activation_params=[0.3, 0.4]>(x, w)
        y3 = {conv}, activation="LeakyRelu", activation_params=[0.3]>(x, w, , x)
        y4 = {conv}>(x, w, b, x)""",
    )


def test_a_fused_gemm_passes_its_attributes_to_its_activation():
    gemm = f"{MS}.FusedGemm<transB=1, alpha=0.5, beta=2.0, activation="
    check(
        17,
        "float[3,4] a, float[5,4] b, float[5] c",
        f"""y1 = {gemm}"Selu", activation_alpha=1.1, activation_gamma=0.7>(a, b, c)
        y2 = {gemm}"ScaledTanh", activation_alpha=1.1, activation_beta=0.7>(a, b, c)
        y3 = {gemm}"ParametricSoftplus", activation_alpha=1.1, activation_beta=0.7>(a, b, c)
        y4 = {gemm}"Tanh">(a, b)  y5 = {MS}.TransposeMatMul<transB=1, alpha=0.5>(a, b)""",
    )


def test_activations_that_onnx_dropped_or_took_in_later():
    check(
        9,
        "float[3,4] x",
        """y1 = Affine<alpha=0.3, beta=2.0>(x)  y2 = ScaledTanh<alpha=0.3, beta=2.0>(x)
        y3 = ParametricSoftplus<alpha=0.3, beta=2.0>(x)  y4 = ThresholdedRelu<alpha=0.2>(x)""",
    )


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [("Cos", UnsupportedError, "activation 'Cos' is not"), ("Clip", ModelError, "Clip needs min and max")],
)
def test_an_activation_that_cannot_be_applied_is_named(name, error, message):
    with pytest.raises(error, match=message):
        imported(model_of(17, "float[1,1,3] x", f'y = {MS}.FusedConv<activation="{name}">(x, x)'))
