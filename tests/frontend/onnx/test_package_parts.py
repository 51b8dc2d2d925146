from tests.small_models import run_python, save, scaler


def test_a_compile_does_not_import_onnx_which_still_works_afterwards(tmp_path, empty_cache):
    code = """
        import pickle, sys, warnings
        import tensmith

        warnings.simplefilter("error")
        tensmith.compile(sys.argv[1]).close()
        assert not {"onnx", "ml_dtypes"} & set(sys.modules)

        import onnx
        from tensmith.frontend.onnx import protos

        assert protos.ModelProto is onnx.ModelProto is onnx.onnx_ml_pb2.ModelProto
        assert protos.OpSchema is onnx.defs.OpSchema is onnx.onnx_cpp2py_export.defs.OpSchema
        model = pickle.loads(pickle.dumps(onnx.load(sys.argv[1])))
        onnx.checker.check_model(model, full_check=True)
        with tensmith.compile(model) as compiled:
            print(compiled.run({"x": [[1, 2, 3]]})[0].tolist())
    """
    assert run_python(code, save(scaler(), tmp_path / "model.onnx")) == "[[2.0, 4.0, 6.0]]"
