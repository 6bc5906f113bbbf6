/* SPDX-License-Identifier: GPL-2.0-only OR MIT */
/* What the programs share with user space. tracing/records.py mirrors this file. */
#pragma once

#define COMM_SIZE 16
#define NAME_SIZE 160
#define PATH_SIZE 384
#define MAX_PROCESSES 16

/* Value of `cgroups`, keyed by cgroup id: what the daemon has published. */
enum role { ROLE_NONE, ROLE_TIER, ROLE_POD, ROLE_CONTAINER, ROLE_INNER };
enum promise { PROMISE_UNKNOWN, PROMISE_NONE, PROMISE_SOFT, PROMISE_HARD };

struct lines {
	u64 request; /* pages */
	u64 floor; /* pages */
	u32 role;
	u32 promise;
};

/* Key and value of the two tally maps. The programs fill one while the daemon empties the other. */
enum tally_kind { TALLY_RECLAIM, TALLY_STALL, TALLY_HIGH_RECLAIM, TALLY_HIGH_SLEEP };
enum cause { CAUSE_NONE, CAUSE_LIMIT, CAUSE_HIGH, CAUSE_KSWAPD, CAUSE_DIRECT, CAUSE_PROACTIVE };
enum side { SIDE_UNKNOWN, SIDE_ABOVE_REQUEST, SIDE_UNDER_REQUEST, SIDE_UNDER_SOFT, SIDE_UNDER_HARD };
enum circumstance { ON_MGLRU = 1, ON_LOW_RETRY = 2, JUST_REPAIRED = 4 };

struct tally_key {
	u64 cgroup; /* lost the pages or the time; 0 outside Kubernetes */
	u64 limiter; /* its limit drove the reclaim; 0 for the machine */
	u64 short_cgroup; /* the lowest one that did not deliver the floor; 0 if all did */
	u64 actor; /* ran the reclaim; set only for pages under a floor */
	u8 kind;
	u8 cause;
	u8 side;
	u8 circumstances;
	u32 padding;
};

struct tally {
	u64 pages;
	u64 nanoseconds;
};

/* Records of the `changes` ring. */
enum change_kind { CHANGE_BORN, CHANGE_REMOVED, CHANGE_WRITTEN };
enum memory_file { FILE_MIN, FILE_LOW, FILE_HIGH, FILE_MAX, FILE_OTHER };

struct process {
	u32 pid;
	char comm[COMM_SIZE];
};

struct change {
	u64 time;
	u64 cgroup;
	u32 kind;
	struct process writer;
	u64 file;
	u64 before; /* pages */
	u64 after; /* pages */
};

struct birth {
	struct change change;
	char path[PATH_SIZE];
};

/* Records of the `kills` ring. They can outlive an upgrade, so only ever append fields. */
struct whereabouts {
	u64 cgroup;
	u32 level;
	u32 role; /* ROLE_NONE: under nothing that the daemon has published */
	char parent_name[NAME_SIZE];
	char name[NAME_SIZE];
};

struct footprint { /* pages */
	u64 usage;
	u64 limit;
	u64 children_min;
	s64 anon;
	s64 file;
	s64 shmem;
};

struct kill {
	u64 sequence;
	u64 time;
	u64 limiter; /* 0 for the machine */
	u32 limiter_level;
	u32 process_count;
	s64 victim_pages;
	s32 victim_score_adj;
	u8 whole_group;
	u8 leaves_main_process;
	u8 stats_flushed;
	u8 padding;
	struct footprint at_limiter;
	struct footprint at_victim;
	struct whereabouts victim;
	struct whereabouts trigger;
	struct process trigger_process;
	struct process processes[MAX_PROCESSES]; /* the chosen victim comes first */
};

/* The one value of `status`, which only the programs write. */
struct status {
	u64 kill_sequence;
	u64 lost_kills;
	u64 lost_changes;
	u64 lost_tallies;
	u64 lost_passes;
	u64 repaired_at;
};

/* The one value of `layout`: what moves too much between kernels for a relocation to follow. */
struct layout {
	u32 memory_subsys;
	u32 kernfs_parent;
	u32 lruvec_in_node;
	u32 mglru_enabled; /* 0: no MGLRU */
	u32 proactive_byte;
	u32 proactive_mask;
	u32 low_retry_byte;
	u32 low_retry_mask;
	u32 stats; /* offset in mem_cgroup */
	u32 stats_indirect;
	u32 stats_batched; /* always current, to within a batch */
	u32 stat_anon; /* offsets in the statistics */
	u32 stat_file;
	u32 stat_shmem;
	u32 overshoot_pages;
};
