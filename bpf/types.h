/* SPDX-License-Identifier: GPL-2.0-only OR MIT */
/*
 * The kernel fields that the programs read. libbpf relocates them; for bcc, tracing/bcc_loader.py
 * rewrites this file with the running kernel's offsets, and expects one field on each line.
 */
#pragma once

struct kernfs_node {
	const char *name;
	void *priv;
	u64 id;
};

struct kernfs_open_file {
	struct kernfs_node *kn;
};

struct cftype {
	char name[64];
	struct cgroup_subsys *ss;
};

struct cgroup_subsys {
	int id;
};

struct cgroup_subsys_state {
	struct cgroup *cgroup;
	unsigned int flags;
	struct cgroup_subsys_state *parent;
};

struct cgroup_root {
	int hierarchy_id;
};

struct cgroup {
	struct cgroup_subsys_state self;
	int level;
	struct kernfs_node *kn;
	struct cgroup_subsys_state *subsys[1];
	struct cgroup_root *root;
};

struct css_set {
	struct cgroup_subsys_state *subsys[1];
};

struct page_counter {
	atomic_long_t usage;
	atomic_long_t children_min_usage;
	atomic_long_t children_low_usage;
	unsigned long min;
	unsigned long low;
	unsigned long high;
	unsigned long max;
};

struct mem_cgroup {
	struct cgroup_subsys_state css;
	struct page_counter memory;
};

struct mem_cgroup_per_node {
	struct mem_cgroup *memcg;
};

struct scan_control {
	struct mem_cgroup *target_mem_cgroup;
	unsigned long nr_reclaimed;
};

struct oom_control {
	struct mem_cgroup *memcg;
	unsigned long totalpages;
	struct task_struct *chosen;
	long chosen_points;
};

struct signal_struct {
	short oom_score_adj;
};

struct pid_namespace {
	struct task_struct *child_reaper;
};

struct nsproxy {
	struct pid_namespace *pid_ns_for_children;
};

struct task_struct {
	unsigned int flags;
	int tgid;
	char comm[16];
	struct task_struct *real_parent;
	struct signal_struct *signal;
	struct nsproxy *nsproxy;
	struct css_set *cgroups;
	unsigned int memcg_nr_pages_over_high;
};
