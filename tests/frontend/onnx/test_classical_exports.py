"""Real exports of scikit-learn, LightGBM and XGBoost, with the exporters' defaults, match ONNX Runtime."""

from importlib import import_module

import numpy as np
import onnxruntime
import pytest

import tensmith.ort

pytestmark = pytest.mark.ml

FEATURES = 6
# The last step decides the target. Each step is a class's path, and perhaps its options.
ESTIMATORS = [
    ("three", "linear_model.LogisticRegression"),
    ("words", "preprocessing.StandardScaler", "linear_model.LogisticRegression"),
    ("two", "linear_model.SGDClassifier", {"loss": "log_loss"}),
    ("three", "linear_model.RidgeClassifier"),
    ("real", "linear_model.LinearRegression"),
    ("pair", "preprocessing.PolynomialFeatures", "linear_model.Ridge"),
    ("real", "preprocessing.RobustScaler", "linear_model.Lasso", {"alpha": 0.01}),
    ("real", "feature_selection.SelectKBest", {"k": 3}, "linear_model.BayesianRidge"),
    ("two", "svm.SVC"),
    ("three", "svm.SVC", {"kernel": "poly"}),
    ("words", "preprocessing.MinMaxScaler", "svm.SVC", {"probability": True}),
    ("two", "svm.LinearSVC"),
    ("real", "svm.SVR"),
    ("none", "svm.OneClassSVM"),
    ("words", "tree.DecisionTreeClassifier"),
    ("pair", "tree.DecisionTreeRegressor"),
    ("two", "ensemble.RandomForestClassifier", {"n_estimators": 20}),
    ("three", "ensemble.ExtraTreesClassifier", {"n_estimators": 20}),
    ("real", "impute.SimpleImputer", "ensemble.RandomForestRegressor", {"n_estimators": 20}),
    ("two", "ensemble.GradientBoostingClassifier", {"n_estimators": 20}),
    ("three", "ensemble.GradientBoostingClassifier", {"n_estimators": 20}),
    ("real", "ensemble.GradientBoostingRegressor", {"n_estimators": 20}),
    ("three", "ensemble.AdaBoostClassifier", {"n_estimators": 4}),
    ("two", "ensemble.BaggingClassifier", {"n_estimators": 3}),
    ("none", "ensemble.IsolationForest", {"n_estimators": 3}),
    ("three", "neighbors.KNeighborsClassifier"),
    ("real", "neighbors.KNeighborsRegressor"),
    ("three", "naive_bayes.GaussianNB"),
    ("two", "preprocessing.Binarizer", "naive_bayes.BernoulliNB"),
    ("three", "discriminant_analysis.LinearDiscriminantAnalysis"),
    ("three", "neural_network.MLPClassifier", {"max_iter": 20}),
    ("two", "calibration.CalibratedClassifierCV", {"cv": 2}),
    ("none", "preprocessing.Normalizer", "decomposition.PCA", {"n_components": 3}),
    ("none", "preprocessing.MaxAbsScaler", "cluster.KMeans", {"n_clusters": 3}),
    ("none", "mixture.GaussianMixture", {"n_components": 2}),
]


def data(target: str, missing: bool = False):
    """Rows to fit, their targets, and rows to try."""
    random = np.random.default_rng(0)
    x = random.standard_normal((450, FEATURES), np.float32)
    x[:, 5] = random.integers(0, 8, len(x))
    real = x[:, 0] + np.sin(2 * x[:, 1]) + x[:, 5] % 3 - 1 + random.standard_normal(len(x)) / 3
    three = np.digitize(real, [-0.5, 0.5])
    if missing:
        x[random.random(x.shape) < 0.1] = np.nan
    words, pair = np.array(["low", "middle", "high"])[three], np.column_stack([real, real**2])
    y = {"real": real, "pair": pair, "two": (real > 0) * 1, "three": three, "words": words}.get(target, real)
    return x[:300], y[:300], x[300:]


def assert_matches(model, x):
    options, source = onnxruntime.SessionOptions(), model.SerializeToString()
    options.intra_op_num_threads = 1  # with more it adds the trees in another order, which decides tied votes
    sessions = tensmith.ort.InferenceSession(source), onnxruntime.InferenceSession(source, options)
    for rows in (x, x[:1]):
        for got, wanted in zip(*(session.run(None, {"X": rows}) for session in sessions), strict=True):
            if isinstance(wanted, list):
                assert [sorted(each) for each in got] == [sorted(each) for each in wanted]
                got, wanted = (np.array([[row[k] for k in sorted(row)] for row in y]) for y in (got, wanted))
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5, strict=True)
            else:
                np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", ESTIMATORS, ids=lambda case: "-".join(x for x in case if isinstance(x, str)))
def test_scikit_learn(case):
    from skl2onnx import to_onnx
    from sklearn.pipeline import make_pipeline

    steps = []
    for part in case[1:]:
        if isinstance(part, dict):
            steps[-1].set_params(**part)
            continue
        module, name = part.split(".")
        steps.append(getattr(import_module(f"sklearn.{module}"), name)())
        if "random_state" in steps[-1].get_params():
            steps[-1].set_params(random_state=0)
    x, y, fresh = data(case[0], missing="impute.SimpleImputer" in case)
    fitted = (make_pipeline(*steps) if steps[1:] else steps[0]).fit(x, y)
    assert_matches(to_onnx(fitted, x[:1], target_opset={"": 18, "ai.onnx.ml": 3}), fresh)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["TfidfVectorizer", "CountVectorizer", "OneHotEncoder", "FeatureHasher"])
def test_scikit_learn_on_strings(name):
    from skl2onnx import to_onnx
    from skl2onnx.common.data_types import StringTensorType
    from sklearn.feature_extraction import FeatureHasher
    from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    first = {
        "TfidfVectorizer": TfidfVectorizer(ngram_range=(1, 2)),
        "CountVectorizer": CountVectorizer(stop_words=["the"]),
        "OneHotEncoder": OneHotEncoder(handle_unknown="ignore"),
        "FeatureHasher": FeatureHasher(16, input_type="string", dtype=np.float32),
    }[name]
    words = (
        np.random.default_rng(0).choice(["the", "Cat", "dog", "sat", "ran", "far"], (60, 3)).astype(object)
    )
    x = (words + " ").sum(axis=1) if "Vectorizer" in name else words
    fitted = make_pipeline(first, LogisticRegression()).fit(x[:40], words[:40, 0])
    options = {id(first): {"locale": "C.UTF-8"}} if "Vectorizer" in name else None
    types = [("X", StringTensorType([None, *x.shape[1:]]))]
    assert_matches(to_onnx(fitted, initial_types=types, options=options, target_opset=18), x[40:])


def input_types():
    from onnxmltools.convert.common.data_types import FloatTensorType

    return [("X", FloatTensorType([None, FEATURES]))]


@pytest.mark.parametrize("target", ["real", "two", "words"])
def test_lightgbm_with_missing_values_and_categories(target):
    from lightgbm import LGBMClassifier, LGBMRegressor
    from onnxmltools import convert_lightgbm

    x, y, fresh = data(target, missing=True)
    kind = LGBMRegressor if target == "real" else LGBMClassifier
    fitted = kind(n_estimators=20, min_data_per_group=5, n_jobs=1, verbose=-1).fit(
        x, y, categorical_feature=[5]
    )
    assert_matches(convert_lightgbm(fitted, initial_types=input_types()), fresh)


@pytest.mark.parametrize("target", ["real", "two", "three"])
def test_xgboost_with_missing_values(target):
    from onnxmltools import convert_xgboost
    from xgboost import XGBClassifier, XGBRegressor

    x, y, fresh = data(target, missing=True)
    fitted = (XGBRegressor if target == "real" else XGBClassifier)(n_estimators=20, n_jobs=1).fit(x, y)
    assert_matches(convert_xgboost(fitted, initial_types=input_types()), fresh)
