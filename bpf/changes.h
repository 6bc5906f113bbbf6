/* SPDX-License-Identifier: GPL-2.0-only OR MIT */
/* Births and deaths of cgroups, and who changed a memory setting, so that nobody polls the tree. */
#pragma once

#include "common.h"

/* Deeper than any runtime puts a container, yet within find_owner()'s reach. */
#define MAX_REPORTED_LEVEL 12

/* Short names are compared as little-endian words, since bcc has nowhere to put a string. */
#define WORD(a, b, c, d) ((u32)(a) | (u32)(b) << 8 | (u32)(c) << 16 | (u32)(d) << 24)

/* What a container makes inside itself is not reported, except for the child that crun makes. */
INLINE bool is_reported(struct cgroup *cgroup)
{
	struct cgroup *parent = parent_cgroup(cgroup);
	struct kernfs_node *node = READ(cgroup->kn);
	struct cgroup_root *root = READ(cgroup->root);
	struct owner owner;
	u32 name[3] = {};

	if (READ(root->hierarchy_id) || READ(cgroup->level) > MAX_REPORTED_LEVEL)
		return false;
	find_owner(&owner, parent);
	if (owner.role < ROLE_CONTAINER)
		return true;
	bpf_probe_read_kernel_str(name, sizeof(name), READ(node->name));
	return owner.role == ROLE_CONTAINER && owner.cgroup == parent &&
	       name[0] == WORD('c', 'o', 'n', 't') && name[1] == WORD('a', 'i', 'n', 'e') &&
	       name[2] == 'r';
}

INLINE void *begin_change(struct cgroup *cgroup, enum change_kind kind, u64 size)
{
	struct change *change = bpf_ringbuf_reserve(MAP(changes), size, 0);

	if (!change) {
		COUNT_LOSS(lost_changes);
		return NULL;
	}
	change->time = bpf_ktime_get_ns();
	change->cgroup = cgroup_id(cgroup);
	change->kind = kind;
	describe_process(&change->writer, current_task());
	return change;
}

INLINE void cgroup_born(struct cgroup *cgroup, const char *path)
{
	struct birth *birth;

	if (!is_reported(cgroup))
		return;
	birth = begin_change(cgroup, CHANGE_BORN, sizeof(*birth));
	if (!birth)
		return;
	bpf_probe_read_kernel_str(birth->path, PATH_SIZE, path);
	bpf_ringbuf_submit(birth, FORCE_WAKEUP);
}

INLINE void cgroup_removed(struct cgroup *cgroup)
{
	u64 id = cgroup_id(cgroup);
	struct change *change;

	if (!is_reported(cgroup))
		return;
	bpf_map_delete_elem(MAP(cgroups), &id);
	change = begin_change(cgroup, CHANGE_REMOVED, sizeof(*change));
	if (change)
		bpf_ringbuf_submit(change, FORCE_WAKEUP);
}

INLINE u64 read_setting(struct mem_cgroup *memcg, u32 file)
{
	struct page_counter *memory = &memcg->memory;

	if (file == FILE_MIN)
		return READ(memory->min);
	if (file == FILE_LOW)
		return READ(memory->low);
	return file == FILE_HIGH ? READ(memory->high) : READ(memory->max);
}

INLINE void enter_write(struct kernfs_open_file *open_file)
{
	struct layout *kernel = only_value(MAP(layout));
	struct kernfs_node *node = READ(open_file->kn), *directory;
	struct cftype *type = READ(node->priv);
	struct cgroup_subsys *controller = READ(type->ss);
	struct task_state *state;
	struct cgroup *cgroup;
	u64 name;

	if (!kernel || !controller || READ(controller->id) * sizeof(void *) != kernel->memory_subsys)
		return;
	state = make_state();
	if (!state)
		return;
	directory = READ_AS(struct kernfs_node *, (void *)node + kernel->kernfs_parent);
	cgroup = READ(directory->priv);
	name = READ_AS(u64, &type->name);
	state->file = name == WORD('m', 'i', 'n', 0)   ? FILE_MIN :
		      name == WORD('l', 'o', 'w', 0)   ? FILE_LOW :
		      name == WORD('h', 'i', 'g', 'h') ? FILE_HIGH :
		      name == WORD('m', 'a', 'x', 0)   ? FILE_MAX :
							 FILE_OTHER;
	state->written = memory_controller(&cgroup->subsys);
	state->value_before = read_setting(state->written, state->file);
}

INLINE void note_repair(struct mem_cgroup *memcg, u32 file, u64 before)
{
	struct status *totals = only_value(MAP(status));
	u64 id = cgroup_id(READ(memcg->css.cgroup));
	struct lines *lines = bpf_map_lookup_elem(MAP(cgroups), &id);
	u64 claims = file == FILE_MIN ? READ_COUNTER(memcg->memory.children_min_usage) :
					READ_COUNTER(memcg->memory.children_low_usage);

	if (totals && (before < claims || (lines && before < lines->floor)))
		totals->repaired_at = bpf_ktime_get_ns();
}

INLINE void leave_write(void)
{
	struct task_state *state = find_state();
	struct mem_cgroup *memcg;
	struct change *change;
	struct cgroup *cgroup;
	u64 after;

	if (!state || !state->written)
		return;
	memcg = state->written;
	state->written = NULL;
	after = read_setting(memcg, state->file);
	cgroup = READ(memcg->css.cgroup);
	/* systemd rewrites every file of a unit, mostly with the value that it has. */
	if (state->file == FILE_OTHER || after == state->value_before || !is_reported(cgroup))
		return;
	if (state->file <= FILE_LOW && after > state->value_before)
		note_repair(memcg, state->file, state->value_before);

	change = begin_change(cgroup, CHANGE_WRITTEN, sizeof(*change));
	if (!change)
		return;
	change->file = state->file;
	change->before = state->value_before;
	change->after = after;
	bpf_ringbuf_submit(change, FORCE_WAKEUP);
}
