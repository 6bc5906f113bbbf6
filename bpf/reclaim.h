/* SPDX-License-Identifier: GPL-2.0-only OR MIT */
/*
 * Reclaim, charged to the cgroup that lost the pages and split at its request and its floor.
 * The hooks are on the batches that take pages, not on the kernel's visit to each cgroup: on a full
 * node, nearly all visits take nothing.
 */
#pragma once

#include "common.h"

#define PF_KSWAPD 0x00020000

INLINE void open_batch(struct lruvec *lruvec, struct scan_control *scan, enum batch batch)
{
	struct layout *kernel = only_value(MAP(layout));
	struct task_state *state = make_state();
	struct mem_cgroup_per_node *node;
	u64 usage;

	if (!kernel || !state)
		return;
	/* A classic batch need not end, so only the others can tell that they are open already. */
	if (batch != BATCH_CLASSIC) {
		u64 reclaimed = READ(scan->nr_reclaimed);

		if (state->open_batch == batch) {
			if (state->lruvec == lruvec && state->scan == scan &&
			    state->reclaimed_before == reclaimed)
				return; /* This is the spare: see tracing/hooks.py. */
			COUNT_LOSS(lost_passes); /* A kretprobe ran out of instances. */
		}
		state->reclaimed_before = reclaimed;
	}
	state->open_batch = batch;
	state->scan = scan;
	if (state->lruvec != lruvec) {
		state->lruvec = lruvec;
		state->pass_peak = 0;
	}
	/* Read back from the map, it is a plain number, which the verifier lets us subtract from. */
	node = *(void *volatile *)&state->lruvec - kernel->lruvec_in_node;
	state->victim = READ(node->memcg);
	state->target = READ(scan->target_mem_cgroup);
	state->usage_before = usage = READ_COUNTER(state->victim->memory.usage);
	if (usage > state->pass_peak)
		state->pass_peak = usage;
}

INLINE bool has_bit(void *base, u32 byte, u32 mask)
{
	return mask && READ_AS(u8, base + byte) & mask;
}

INLINE enum cause find_cause(struct task_state *state, struct layout *kernel)
{
	if (has_bit(state->scan, kernel->proactive_byte, kernel->proactive_mask))
		return CAUSE_PROACTIVE;
	if (!state->target)
		return READ(current_task()->flags) & PF_KSWAPD ? CAUSE_KSWAPD : CAUSE_DIRECT;
	if (state->high_since || (state->written && state->file == FILE_HIGH))
		return CAUSE_HIGH;
	return CAUSE_LIMIT;
}

/*
 * The lowest cgroup under the target that did not deliver the floor when the batch began, or 0.
 * The batch has since lowered each level's claim on its parent, so that much is added back.
 */
INLINE u64 find_short_cgroup(struct task_state *state, u64 floor, u64 pages, bool hard)
{
	struct mem_cgroup *memcg = state->victim, *parent;
	u64 released = 0;

#pragma nounroll
	for (int depth = 0; depth < MAX_DEPTH && memcg != state->target; depth++) {
		struct page_counter *memory = &memcg->memory;
		u64 setting = hard ? READ(memory->min) : READ(memory->low);
		u64 claims = hard ? READ_COUNTER(memory->children_min_usage) :
				    READ_COUNTER(memory->children_low_usage);
		u64 usage = READ_COUNTER(memory->usage);

		parent = parent_memcg(memcg);
		if (!parent)
			break;
		if (setting < floor || (depth && setting < claims + released))
			return cgroup_id(READ(memcg->css.cgroup));
		released = smaller(usage + pages, setting) - smaller(usage, setting);
		memcg = parent;
	}
	return 0;
}

INLINE u8 find_circumstances(struct task_state *state, struct layout *kernel)
{
	struct status *totals = only_value(MAP(status));
	u8 found = 0;

	if (kernel->mglru_enabled && has_bit(state->lruvec, kernel->mglru_enabled, 1))
		found |= ON_MGLRU;
	if (has_bit(state->scan, kernel->low_retry_byte, kernel->low_retry_mask))
		found |= ON_LOW_RETRY;
	/* The kernel may have chosen this victim before a short value was put right. */
	if (totals && totals->repaired_at && bpf_ktime_get_ns() - totals->repaired_at < SECOND)
		found |= JUST_REPAIRED;
	return found;
}

/* Overshoot is forgiven only to a pass, a run of batches, that began above the line. */
INLINE u64 pages_under(u64 line, u64 usage, u64 peak, u64 pages, u64 overshoot)
{
	u64 spared;

	if (peak > line)
		line -= smaller(line, overshoot);
	spared = usage - smaller(usage, line);
	return line ? pages - smaller(pages, spared) : 0;
}

INLINE void charge_batch(struct task_state *state, u64 pages)
{
	struct layout *kernel = only_value(MAP(layout));
	struct tally_key key = { .kind = TALLY_RECLAIM };
	u64 usage, peak, floor, under_request, under_floor;
	struct cgroup *cgroup;
	struct owner owner;
	u32 promise;

	state->open_batch = BATCH_NONE;
	if (!kernel || !pages)
		return;
	state->stall_pages += pages;

	cgroup = READ(state->victim->css.cgroup);
	find_owner(&owner, cgroup);
	key.cgroup = owner.id;
	key.limiter = limiter_id(&owner, state->target);
	key.cause = find_cause(state, kernel);
	if (!owner.lines || owner.lines->promise == PROMISE_UNKNOWN) {
		add_tally(&key, pages, 0);
		return;
	}

	promise = owner.lines->promise;
	floor = owner.lines->floor;
	usage = state->usage_before;
	peak = state->pass_peak;
	if (owner.cgroup != cgroup) {
		/* How a container shares its protection among its own cgroups is its affair. */
		usage = READ_COUNTER(memory_controller(&owner.cgroup->subsys)->memory.usage);
		peak = usage += pages;
		floor = 0;
	}
	under_request = pages_under(owner.lines->request, usage, peak, pages, kernel->overshoot_pages);
	under_floor = pages_under(floor, usage, peak, pages, kernel->overshoot_pages);
	under_floor = smaller(under_floor, under_request);

	key.side = SIDE_ABOVE_REQUEST;
	if (pages > under_request)
		add_tally(&key, pages - under_request, 0);
	key.side = SIDE_UNDER_REQUEST;
	if (under_request > under_floor)
		add_tally(&key, under_request - under_floor, 0);
	if (!under_floor)
		return;

	key.side = promise == PROMISE_HARD ? SIDE_UNDER_HARD : SIDE_UNDER_SOFT;
	if (key.limiter != key.cgroup) {
		key.short_cgroup = find_short_cgroup(state, floor, pages, promise == PROMISE_HARD);
		key.circumstances = find_circumstances(state, kernel);
		find_owner(&owner, task_cgroup(current_task()));
		key.actor = owner.id;
	}
	add_tally(&key, under_floor, 0);
}

INLINE void close_batch(enum batch batch)
{
	struct task_state *state = find_state();

	if (state && state->open_batch == batch)
		charge_batch(state, READ(state->scan->nr_reclaimed) - state->reclaimed_before);
}

/* shrink_inactive_list() is mostly inlined. It begins by isolating, and ends with a tracepoint. */
INLINE void enter_isolate(struct lruvec *lruvec, struct scan_control *scan)
{
	open_batch(lruvec, scan, BATCH_CLASSIC);
}

INLINE void shrank_inactive(u64 pages)
{
	struct task_state *state = find_state();

	if (state && state->open_batch == BATCH_CLASSIC)
		charge_batch(state, pages);
}

/* Stands in for those two where the isolating function cannot be traced. */
INLINE void enter_lruvec(struct lruvec *lruvec, struct scan_control *scan)
{
	open_batch(lruvec, scan, BATCH_WHOLE_PASS);
}

INLINE void leave_lruvec(void)
{
	close_batch(BATCH_WHOLE_PASS);
}

INLINE void enter_evict(struct lruvec *lruvec, struct scan_control *scan)
{
	open_batch(lruvec, scan, BATCH_MGLRU);
}

/* The same function from v6.17, where the number to scan comes first. */
INLINE void enter_sized_evict(struct lruvec *lruvec, struct scan_control *scan)
{
	enter_evict(lruvec, scan);
}

INLINE void leave_evict(void)
{
	close_batch(BATCH_MGLRU);
}
