"""Chooses the kind of device that a server's settings describe."""

from tensmith.base.errors import UnsupportedError
from tensmith.base.host import host_features, host_level
from tensmith.base.target import without_amx
from tensmith.remote.served import DeviceSettings, ServedDevice
from tensmith.remote.served_cpu import ServedCpu
from tensmith.remote.served_gpu import ServedGpu, check_gpu


def check_settings(settings: DeviceSettings) -> None:
    """Refuse, as the server starts, what no session could use."""
    if settings.runner is not None:
        from tensmith.remote.runner.launch import command_words, runner_program  # imports the back end

        command_words(settings.runner)
        runner_program(settings.target.architecture)  # a first build would eat into a session's time
        return
    if settings.gpu is not None:
        check_gpu(settings.gpu, settings.target)
        return
    target, host = without_amx(settings.target), host_level()
    if target.architecture != host.architecture or not host_features().issuperset(target.features):
        raise UnsupportedError(
            f"this machine is {host.name}, so it cannot be a device with the target {target.name}; "
            f"give a runner that starts one"
        )


def make_device(settings: DeviceSettings) -> ServedDevice:
    if settings.runner is not None:
        from tensmith.remote.runner.served import ServedRunner

        return ServedRunner(settings)
    return ServedCpu(settings) if settings.gpu is None else ServedGpu(settings)
