from tutti import cgroups


def lay_out_cgroups(root, monkeypatch, own, files):
    """`own` is the text of /proc/self/cgroup, and `files` are below /sys/fs/cgroup."""
    written = {"proc/self/cgroup": own, "proc/meminfo": f"Mapped:   {20 << 20} kB"}
    for name, text in (written | {f"sys/fs/cgroup/{name}": x for name, x in files.items()}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    monkeypatch.setattr(cgroups, "_ROOT", root)
