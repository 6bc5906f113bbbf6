/* SPDX-License-Identifier: GPL-2.0-only OR MIT */
/* The maps, and the step from any cgroup to the container that answers for it. */
#pragma once

#include "compat.h"
#include "records.h"

#define CSS_ONLINE (1 << 1)
#define INSERT_ONLY 1 /* BPF_NOEXIST */
#define FORCE_WAKEUP 2 /* BPF_RB_FORCE_WAKEUP: the daemon reads ahead of what it has consumed */
#define SECOND 1000000000ULL
#define MAX_DEPTH 16

/* Shapes and sizes are in tracing/maps.py. */
DECLARE_MAP(layout)
DECLARE_MAP(status)
DECLARE_MAP(epoch)
DECLARE_MAP(cgroups)
DECLARE_MAP(tasks)
DECLARE_MAP(tallies_even)
DECLARE_MAP(tallies_odd)
DECLARE_MAP(pending_kill)
DECLARE_MAP(kills)
DECLARE_MAP(changes)

enum batch { BATCH_NONE, BATCH_CLASSIC, BATCH_MGLRU, BATCH_WHOLE_PASS };

/* Carries an entry to its exit. Kept between calls, which is cheaper than deleting it. */
struct task_state {
	struct lruvec *lruvec;
	struct scan_control *scan;
	struct mem_cgroup *victim;
	struct mem_cgroup *target;
	u64 usage_before;
	u64 reclaimed_before;
	u64 pass_peak; /* the highest usage in this run of batches from one lruvec */
	u64 stalled_since;
	u64 stall_pages;
	u64 high_since;
	u64 left_high_at;
	u64 asleep_since;
	struct mem_cgroup *written;
	u64 value_before;
	u32 file;
	u32 open_batch;
};

struct owner {
	u64 id; /* 0 outside Kubernetes */
	struct cgroup *cgroup;
	struct lines *lines; /* NULL until the daemon has published this very cgroup */
	u32 role;
};

INLINE void *only_value(void *map)
{
	u32 zero = 0;

	return bpf_map_lookup_elem(map, &zero);
}

#define COUNT_LOSS(field)                                           \
	do {                                                        \
		struct status *losses = only_value(MAP(status));    \
		if (losses)                                         \
			__sync_fetch_and_add(&losses->field, 1);    \
	} while (0)

INLINE u64 smaller(u64 a, u64 b)
{
	return a < b ? a : b;
}

INLINE struct task_struct *current_task(void)
{
	return (struct task_struct *)bpf_get_current_task();
}

INLINE struct task_state *find_state(void)
{
	u32 thread = bpf_get_current_pid_tgid();

	return bpf_map_lookup_elem(MAP(tasks), &thread);
}

INLINE struct task_state *make_state(void)
{
	u32 thread = bpf_get_current_pid_tgid();
	struct task_state *state = bpf_map_lookup_elem(MAP(tasks), &thread);

	if (!state) {
		struct task_state fresh = {};

		bpf_map_update_elem(MAP(tasks), &thread, &fresh, INSERT_ONLY);
		state = bpf_map_lookup_elem(MAP(tasks), &thread);
		if (!state)
			COUNT_LOSS(lost_passes);
	}
	return state;
}

INLINE u64 cgroup_id(struct cgroup *cgroup)
{
	struct kernfs_node *node = READ(cgroup->kn);

	return READ(node->id);
}

/* A css is the first member of both a cgroup and a mem_cgroup. */
INLINE struct cgroup *parent_cgroup(struct cgroup *cgroup)
{
	return (struct cgroup *)READ(cgroup->self.parent);
}

INLINE struct mem_cgroup *parent_memcg(struct mem_cgroup *memcg)
{
	return (struct mem_cgroup *)READ(memcg->css.parent);
}

INLINE struct mem_cgroup *memory_controller(void *subsystems)
{
	struct layout *kernel = only_value(MAP(layout));

	if (!kernel)
		return NULL;
	return READ_AS(struct mem_cgroup *, subsystems + kernel->memory_subsys);
}

INLINE struct cgroup *task_cgroup(struct task_struct *task)
{
	struct css_set *set = READ(task->cgroups);
	struct mem_cgroup *memcg = memory_controller(&set->subsys);

	return READ(memcg->css.cgroup);
}

INLINE void describe_process(struct process *process, struct task_struct *task)
{
	process->pid = READ(task->tgid);
	bpf_probe_read_kernel(process->comm, COMM_SIZE, &task->comm);
}

/*
 * Whatever a container nests is rolled up into it, so that no pod can fill the maps or pose as
 * another. Pods and containers too young to be published are found by their depth under one that
 * is. Removed cgroups count as their parent.
 */
INLINE void find_owner(struct owner *owner, struct cgroup *cgroup)
{
	struct cgroup *child = NULL, *grandchild = NULL;
	struct lines *lines = NULL;
	u64 id = 0;

	__builtin_memset(owner, 0, sizeof(*owner));
#pragma nounroll
	for (int depth = 0; depth < MAX_DEPTH && cgroup; depth++) {
		id = cgroup_id(cgroup);
		lines = bpf_map_lookup_elem(MAP(cgroups), &id);
		if (lines)
			break;
		if (READ(cgroup->self.flags) & CSS_ONLINE) {
			grandchild = child;
			child = cgroup;
		}
		cgroup = parent_cgroup(cgroup);
	}
	if (!lines)
		return;

	if (lines->role >= ROLE_CONTAINER || !child) {
		*owner = (struct owner){ id, cgroup, lines, lines->role };
		return;
	}
	if (lines->role == ROLE_POD)
		grandchild = child;
	owner->cgroup = grandchild ?: child;
	owner->role = grandchild ? ROLE_CONTAINER : ROLE_POD;
	owner->id = cgroup_id(owner->cgroup);
}

/* 0 for the machine. A limit inside a container counts as the container's. */
INLINE u64 limiter_id(struct owner *owner, struct mem_cgroup *target)
{
	struct cgroup *cgroup, *own = owner->cgroup;
	int level;

	if (!target || !own)
		return 0;
	cgroup = READ(target->css.cgroup);
	if (cgroup == own)
		return owner->id;
	level = READ(cgroup->level);
	if (!level)
		return 0;
	return level > READ(own->level) ? owner->id : cgroup_id(cgroup);
}

INLINE void add_tally(struct tally_key *key, u64 pages, u64 nanoseconds)
{
	u32 *odd = only_value(MAP(epoch));
	struct tally *sum, zero = {};

	if (!odd)
		return;
	/* Each call names its map, so that the verifier can inline it. */
	if (*odd)
		sum = bpf_map_lookup_elem(MAP(tallies_odd), key);
	else
		sum = bpf_map_lookup_elem(MAP(tallies_even), key);
	if (!sum) {
		void *map = *odd ? MAP(tallies_odd) : MAP(tallies_even);

		bpf_map_update_elem(map, key, &zero, INSERT_ONLY);
		sum = bpf_map_lookup_elem(map, key);
	}
	if (!sum) {
		COUNT_LOSS(lost_tallies);
		return;
	}
	/* clang turns adding a constant 0 into an atomic OR, which kernels before v5.12 lack. */
	if (pages)
		__sync_fetch_and_add(&sum->pages, pages);
	if (nanoseconds)
		__sync_fetch_and_add(&sum->nanoseconds, nanoseconds);
}
