"""Made-up /sys and /proc trees."""

V1, V2, CARD = "sys/fs/cgroup/memory/", "sys/fs/cgroup/", "sys/bus/pci/devices/0000:3b:00.0/"


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root
