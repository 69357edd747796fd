import pytest

from streamer.runtime.capacity import available_memory


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "usage", "stat"),
    [
        ("0::/pod/own", "pod", "memory.max", "memory.current", "inactive_file"),
        ("0::/pod/own", "pod/own", "memory.high", "memory.current", "inactive_file"),
        (
            "4:memory:/a",
            "memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_active_file",
        ),
    ],
)
def test_cgroup_limits_count(membership, folder, limit, usage, stat, tmp_path):
    files = {
        "proc/meminfo": "MemAvailable: 999 kB",
        "proc/self/cgroup": membership,
        "sys/fs/cgroup/pod/own/memory.max": "max",
        f"sys/fs/cgroup/{folder}/{limit}": "1000\n",
        f"sys/fs/cgroup/{folder}/{usage}": "900\n",
        f"sys/fs/cgroup/{folder}/memory.stat": f"shmem 500\n{stat} 300\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_memory(tmp_path) == 400
