from tensmith.base.os.linux import cpu


def test_usable_memory_follows_the_cgroup(machine):
    machine({"proc/self/cgroup": "0::/a", "sys/fs/cgroup/a/memory.max": "1048576"})
    assert cpu.usable_memory() == 1048576


def test_spare_memory_leaves_out_what_is_in_use_and_a_margin(machine, monkeypatch):
    monkeypatch.setattr(cpu, "usable_memory", lambda: 1000 << 10)
    machine({"proc/meminfo": "MemFree: 1 kB\nMemAvailable:  900 kB", "proc/self/status": "RssAnon:\t 300 kB"})
    assert cpu.spare_memory() == 600 << 10
    machine({"proc/meminfo": "MemAvailable:  250 kB"})
    assert cpu.spare_memory() == 150 << 10
