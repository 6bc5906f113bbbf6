"""The cgroup tree: its files and the ways that kubelets and runtimes name it."""
