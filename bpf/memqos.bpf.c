// SPDX-License-Identifier: GPL-2.0-only OR MIT
/*
 * The entry points. tracing/hooks.py says where each is attached. The handlers live in headers
 * because bcc rewrites the main file, and leaves what it includes alone.
 */
#include "changes.h"
#include "oom.h"
#include "reclaim.h"
#include "stall.h"

ON_ENTRY_2(enter_isolate, 1, 4)
ON_TRACEPOINT(shrank_inactive, ctx[2])
ON_ENTRY_2(enter_lruvec, 0, 1)
ON_EXIT(leave_lruvec)
ON_ENTRY_2(enter_evict, 0, 1)
ON_ENTRY_2(enter_sized_evict, 1, 2)
ON_EXIT(leave_evict)

ON_TRACEPOINT(begin_direct)
ON_TRACEPOINT(end_direct)
ON_TRACEPOINT(begin_limit)
ON_TRACEPOINT(end_limit)

ON_ENTRY_0(enter_high)
ON_ENTRY_0(enter_high_handler)
ON_EXIT(leave_high)
ON_ENTRY_0(enter_sleep)
ON_EXIT(leave_sleep)

ON_ENTRY_1(enter_decision)
ON_EXIT(leave_report)
ON_ENTRY_1(enter_kill)
ON_EXIT(leave_decision)

ON_TRACEPOINT(cgroup_born, (void *)ctx[0], (void *)ctx[1])
ON_TRACEPOINT(cgroup_removed, (void *)ctx[0])
ON_ENTRY_1(enter_write)
ON_EXIT(leave_write)
