/* SPDX-License-Identifier: GPL-2.0-only OR MIT */
/*
 * Time that tasks lose: in reclaim that their own allocation started, and at memory.high.
 * A throttled task alternates between one batch of reclaim and a sleep of at most 2 s. Each piece
 * is counted as it ends, so the total rises while the task is still stuck.
 */
#pragma once

#include "common.h"

/* How soon after reclaim_high() a sleep is taken to be its penalty. */
#define PENALTY_WINDOW (SECOND / 10)

INLINE void charge_current(enum tally_kind kind, enum cause cause, struct mem_cgroup *target,
			   u64 pages, u64 nanoseconds)
{
	struct tally_key key = { .kind = kind, .cause = cause };
	struct owner owner;

	find_owner(&owner, task_cgroup(current_task()));
	key.cgroup = owner.id;
	key.limiter = limiter_id(&owner, target);
	add_tally(&key, pages, nanoseconds);
}

INLINE void begin_stall(void)
{
	struct task_state *state = make_state();

	if (!state)
		return;
	if (state->open_batch > BATCH_CLASSIC)
		COUNT_LOSS(lost_passes);
	state->open_batch = BATCH_NONE;
	state->pass_peak = 0;
	if (state->high_since || state->written)
		return;
	state->stalled_since = bpf_ktime_get_ns();
	state->stall_pages = 0;
	state->target = NULL;
}

INLINE void end_stall(enum cause cause)
{
	struct task_state *state = find_state();
	u64 since;

	if (!state || !state->stalled_since)
		return;
	since = state->stalled_since;
	state->stalled_since = 0;
	if (cause == CAUSE_DIRECT || state->target)
		charge_current(TALLY_STALL, cause, state->target, state->stall_pages,
			       bpf_ktime_get_ns() - since);
}

INLINE void begin_direct(void)
{
	begin_stall();
}

INLINE void end_direct(void)
{
	end_stall(CAUSE_DIRECT);
}

INLINE void begin_limit(void)
{
	begin_stall();
}

INLINE void end_limit(void)
{
	end_stall(CAUSE_LIMIT);
}

INLINE void enter_high(void)
{
	struct task_state *state = make_state();

	if (state)
		state->high_since = bpf_ktime_get_ns();
}

/*
 * Stands in for enter_high() where reclaim_high() cannot be traced. Before v6.18 the handler runs
 * on every return to user mode, mostly with nothing to do.
 */
INLINE void enter_high_handler(void)
{
	if (READ(current_task()->memcg_nr_pages_over_high))
		enter_high();
}

INLINE void leave_high(void)
{
	struct task_state *state = find_state();

	if (!state || !state->high_since)
		return;
	state->left_high_at = bpf_ktime_get_ns();
	charge_current(TALLY_HIGH_RECLAIM, CAUSE_HIGH, NULL, 0,
		       state->left_high_at - state->high_since);
	state->high_since = 0;
}

INLINE void enter_sleep(void)
{
	struct task_state *state = find_state();
	u64 now;

	if (!state)
		return;
	leave_high(); /* under the stand-in, the sleep is inside the handler */
	now = bpf_ktime_get_ns();
	state->asleep_since = now - state->left_high_at < PENALTY_WINDOW ? now : 0;
	state->left_high_at = 0;
}

INLINE void leave_sleep(void)
{
	struct task_state *state = find_state();

	if (!state || !state->asleep_since)
		return;
	charge_current(TALLY_HIGH_SLEEP, CAUSE_HIGH, NULL, 0,
		       bpf_ktime_get_ns() - state->asleep_since);
	state->asleep_since = 0;
}
