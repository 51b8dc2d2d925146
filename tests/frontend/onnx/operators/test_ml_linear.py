"""Linear models, support vector machines and their preprocessing agree with ONNX Runtime."""

import numpy as np
import pytest

from tensmith.base.errors import ModelError
from tests.frontend.onnx.models import agrees, imported, numbers
from tests.frontend.onnx.operators.classical import model_of
from tests.frontend.onnx.operators.oracle import check


def listed(count):
    return numbers(count).tolist()


def same(operator, dtype=np.float32, **attributes):
    agrees(model_of(operator, dtype, **attributes), *({"x": numbers(n, 5).astype(dtype)} for n in (1, 37)))


@pytest.mark.parametrize(
    ("scores", "labels", "transform"),
    [(3, [10, 20, 30], "SOFTMAX"), (1, [7, 4], "NONE"), (1, [7, 4], "LOGISTIC")],
)
def test_linear_classifiers(scores, labels, transform):
    weights = {"coefficients": listed(5 * scores), "intercepts": listed(scores)}
    same("LinearClassifier", np.float64, classlabels_ints=labels, post_transform=transform, **weights)


def test_a_linear_regressor():
    same(
        "LinearRegressor", targets=2, coefficients=listed(10), intercepts=listed(2), post_transform="LOGISTIC"
    )


@pytest.mark.parametrize(
    ("counts", "kernel", "probabilities"),
    [
        ([3, 2], "POLY", False),
        ([3, 2], "SIGMOID", True),
        ([2, 1, 3, 2], "RBF", True),
        ([2, 1, 3], "LINEAR", False),
    ],
)
def test_support_vector_classifiers(counts, kernel, probabilities):
    classes, vectors = len(counts), sum(counts)
    pairs = classes * (classes - 1) // 2
    same(
        "SVMClassifier",
        classlabels_ints=[7, 4, 9, 1][:classes],
        vectors_per_class=counts,
        support_vectors=listed(5 * vectors),
        coefficients=listed((classes - 1) * vectors),
        rho=(numbers(pairs) / 9).tolist(),
        kernel_type=kernel,
        kernel_params=[0.2, 0.5, 3.0],
        **({"prob_a": listed(pairs), "prob_b": listed(pairs)[::-1]} if probabilities else {}),
    )


def test_a_support_vector_classifier_with_no_vectors_is_linear():
    same(
        "SVMClassifier", classlabels_ints=[7, 4], coefficients=listed(10), rho=[0.1], kernel_params=[0.0] * 3
    )


@pytest.mark.parametrize("one_class", [0, 1])
def test_support_vector_regressors(one_class):
    vectors = {"n_supports": 4, "support_vectors": listed(20), "coefficients": listed(4), "rho": [0.1]}
    same("SVMRegressor", kernel_type="POLY", kernel_params=[0.2, 0.5, 4.0], one_class=one_class, **vectors)


def test_coefficients_that_do_not_fit_are_refused():
    with pytest.raises(ModelError, match="7 coefficients do not make 2 rows"):
        imported(model_of("LinearRegressor", targets=2, coefficients=listed(7)))


def test_preprocessing():
    check(
        20,
        "float[N,3] x, int64[N,M] i, double[3] v",
        """y1 = ai.onnx.ml.Scaler<offset=[1.0, 2.0, 3.0], scale=[0.5, 2.0, -1.0]>(x)
        y2 = ai.onnx.ml.Scaler<offset=[1.0], scale=[0.5]>(i)
        y3 = ai.onnx.ml.Binarizer<threshold=0.8>(x)
        y4 = ai.onnx.ml.Normalizer<norm="MAX">(x)
        y5 = ai.onnx.ml.Normalizer<norm="L1">(y3)
        y6 = ai.onnx.ml.Normalizer<norm="L2">(v)
        y7 = ai.onnx.ml.Imputer<imputed_value_int64s=[9], replaced_value_int64=-1>(i)
        roots = Sqrt(x)
        y8 = ai.onnx.ml.Imputer<imputed_value_floats=[1.0, 2.0, 3.0], replaced_value_float=nan>(roots)
        y9 = ai.onnx.ml.FeatureVectorizer<inputdimensions=[7, 2]>(i, i)
        y10 = ai.onnx.ml.ArrayFeatureExtractor(x, places)
        y11 = ai.onnx.ml.ArrayFeatureExtractor(v, places)
        y12 = com.microsoft.CDist<metric="sqeuclidean">(x, y1)
        y13 = com.microsoft.CDist<metric="euclidean">(x, y1)""",
        "int64[2,2] places = {2, 0, 0, 1}",
    )
