from tests.small_models import run_python


def test_ctrl_c_inside_llvm_leaves_the_process_sound():
    code = """
        import gc, llvmlite.binding as llvm
        from tensmith.backends.llvm.optimiser import object_code
        from tensmith.backends.cpu.isa import isa_of
        from tensmith.base.host import host_target

        machine = isa_of(host_target()).machine()

        def interrupt(*_):
            raise KeyboardInterrupt

        text, run = "define i32 @one() { ret i32 1 }", llvm.ModulePassManager.run
        llvm.ModulePassManager.run = interrupt
        for _ in range(5):
            try:
                object_code(text, machine)
            except KeyboardInterrupt:
                pass
            gc.collect()
        llvm.ModulePassManager.run = run
        print(object_code(text, machine)[1:4].decode())
    """
    assert run_python(code) == "ELF"
