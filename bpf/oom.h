/* SPDX-License-Identifier: GPL-2.0-only OR MIT */
/*
 * One record per OOM decision, with all that is needed to name a container that is gone before
 * anyone looks. The kernel holds oom_lock throughout, so one pending record serves the machine.
 */
#pragma once

#include "common.h"

struct pending_kill {
	struct kill kill;
	struct mem_cgroup *limiter;
	struct mem_cgroup *victim;
	u32 last_pid;
	u32 open;
};

INLINE void read_name(char *name, struct cgroup *cgroup)
{
	struct kernfs_node *node = READ(cgroup->kn);

	bpf_probe_read_kernel_str(name, NAME_SIZE, READ(node->name));
}

/* The cgroup of the task's container, or the task's own outside Kubernetes. */
INLINE struct cgroup *locate(struct whereabouts *place, struct task_struct *task)
{
	struct cgroup *cgroup = task_cgroup(task);
	struct owner owner;

	find_owner(&owner, cgroup);
	if (owner.role)
		cgroup = owner.role == ROLE_INNER ? parent_cgroup(owner.cgroup) : owner.cgroup;
	place->cgroup = cgroup_id(cgroup);
	place->level = READ(cgroup->level);
	place->role = owner.role;
	read_name(place->name, cgroup);
	read_name(place->parent_name, parent_cgroup(cgroup));
	return cgroup;
}

INLINE void measure(struct footprint *footprint, struct mem_cgroup *memcg, struct layout *kernel)
{
	void *stats = (void *)memcg + kernel->stats;

	if (kernel->stats_indirect)
		stats = READ_AS(void *, stats);
	footprint->usage = READ_COUNTER(memcg->memory.usage);
	footprint->limit = READ(memcg->memory.max);
	footprint->children_min = READ_COUNTER(memcg->memory.children_min_usage);
	footprint->anon = READ_AS(s64, stats + kernel->stat_anon);
	footprint->file = READ_AS(s64, stats + kernel->stat_file);
	footprint->shmem = READ_AS(s64, stats + kernel->stat_shmem);
}

/* A child's parent is in the container. So is the init of a process that came in by exec. */
INLINE bool leaves_main_process(struct task_struct *victim)
{
	struct nsproxy *namespaces = READ(victim->nsproxy);
	struct pid_namespace *pids = READ(namespaces->pid_ns_for_children);
	struct task_struct *init = READ(pids->child_reaper);
	struct cgroup *cgroup = task_cgroup(victim);

	if (READ(init->tgid) == READ(victim->tgid))
		return false;
	return task_cgroup(READ(victim->real_parent)) == cgroup || task_cgroup(init) == cgroup;
}

INLINE void enter_decision(struct oom_control *control)
{
	struct pending_kill *pending = only_value(MAP(pending_kill));
	struct layout *kernel = only_value(MAP(layout));
	struct task_struct *victim = READ(control->chosen);
	struct mem_cgroup *limiter = READ(control->memcg);
	struct signal_struct *signal = READ(victim->signal);
	struct cgroup *cgroup;
	struct kill *kill;

	if (!pending || !kernel)
		return;
	kill = &pending->kill;
	kill->time = bpf_ktime_get_ns();
	kill->process_count = 0;
	kill->whole_group = false;
	kill->stats_flushed = kernel->stats_batched;
	cgroup = READ(limiter->css.cgroup); /* a failed read gives 0, which stands for the machine */
	kill->limiter = cgroup_id(cgroup);
	kill->limiter_level = READ(cgroup->level);

	/* oom_badness() is the victim's size plus its adjustment; this undoes the adjustment. */
	kill->victim_score_adj = READ(signal->oom_score_adj);
	kill->victim_pages = READ(control->chosen_points) -
			     kill->victim_score_adj * (s64)(READ(control->totalpages) / 1000);
	kill->leaves_main_process = leaves_main_process(victim);

	describe_process(&kill->trigger_process, current_task());
	locate(&kill->trigger, current_task());
	cgroup = locate(&kill->victim, victim);
	pending->victim = memory_controller(&cgroup->subsys);
	pending->limiter = limiter;
	pending->last_pid = 0;
	pending->open = true;
}

/* The kernel's own report flushes the statistics, but is limited to ten in five seconds. */
INLINE void leave_report(void)
{
	struct pending_kill *pending = only_value(MAP(pending_kill));

	if (pending && pending->open)
		pending->kill.stats_flushed = true;
}

INLINE void enter_kill(struct task_struct *task)
{
	struct pending_kill *pending = only_value(MAP(pending_kill));
	struct layout *kernel = only_value(MAP(layout));
	u32 pid = READ(task->tgid);
	struct kill *kill;
	u64 count, slot;

	/* During an upgrade two copies of this program see each call. */
	if (!pending || !kernel || !pending->open || pid == pending->last_pid)
		return;
	pending->last_pid = pid;
	kill = &pending->kill;
	count = kill->process_count;
	if (!count) {
		measure(&kill->at_limiter, pending->limiter, kernel);
		measure(&kill->at_victim, pending->victim, kernel);
	} else {
		kill->whole_group = true;
		if (pid == kill->processes[0].pid)
			return; /* a group kill visits the chosen victim again */
	}
	/* Read again and masked, so that the bound is where the verifier can see it. */
	slot = *(volatile u32 *)&kill->process_count & (MAX_PROCESSES - 1);
	if (count < MAX_PROCESSES)
		describe_process(&kill->processes[slot], task);
	kill->process_count++;
}

INLINE void leave_decision(void)
{
	struct pending_kill *pending = only_value(MAP(pending_kill));
	struct status *totals = only_value(MAP(status));

	if (!pending || !totals || !pending->open)
		return;
	pending->open = false;
	if (!pending->kill.process_count)
		return; /* the victim was exiting anyway */
	pending->kill.sequence = ++totals->kill_sequence;
	if (bpf_ringbuf_output(MAP(kills), &pending->kill, sizeof(pending->kill), FORCE_WAKEUP))
		COUNT_LOSS(lost_kills);
}
