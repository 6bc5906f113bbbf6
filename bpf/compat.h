/* SPDX-License-Identifier: GPL-2.0-only OR MIT */
/* Every difference between the two loaders, and between fentry and kprobes. */
#pragma once

/* Where in pt_regs a function's argument is. On x86-64 the first five are di, si, dx, cx, r8. */
#if defined(TARGET_arm64)
#define REGISTER(argument) (argument)
#else
#define REGISTER(argument) ((argument) < 4 ? 14 - (argument) : 9)
#endif

#ifdef WITH_BCC
/* The loader creates the maps, and defines FD_<name> for each. */
#define DECLARE_MAP(name)
#define MAP(name) ((void *)bpf_pseudo_fd(1, FD_##name))
#define SECTION(name)
/* bcc swaps in the older helpers when it cannot read kallsyms. Every supported kernel has these. */
#undef bpf_probe_read_kernel
#undef bpf_probe_read_kernel_str
#else
typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef int s32;
typedef long long s64;
typedef _Bool bool;
#define true 1
#define false 0
#define NULL ((void *)0)

/* Declared here, so that building needs clang and nothing else. */
static void *(*bpf_map_lookup_elem)(void *, const void *) = (void *)1;
static long (*bpf_map_update_elem)(void *, const void *, const void *, u64) = (void *)2;
static long (*bpf_map_delete_elem)(void *, const void *) = (void *)3;
static u64 (*bpf_ktime_get_ns)(void) = (void *)5;
static u64 (*bpf_get_current_pid_tgid)(void) = (void *)14;
static u64 (*bpf_get_current_task)(void) = (void *)35;
static long (*bpf_probe_read_kernel)(void *, u32, const void *) = (void *)113;
static long (*bpf_probe_read_kernel_str)(void *, u32, const void *) = (void *)115;
static long (*bpf_ringbuf_output)(void *, void *, u64, u64) = (void *)130;
static void *(*bpf_ringbuf_reserve)(void *, u64, u64) = (void *)131;
static void (*bpf_ringbuf_submit)(void *, u64) = (void *)132;

#define SECTION(name) __attribute__((section(name), used))
/* A placeholder: the loader swaps in a map of its own making. */
#define DECLARE_MAP(name) struct { int (*type)[1]; } name SECTION(".maps");
#define MAP(name) ((void *)&name)
#define WITH_FENTRY
#define WITH_KPROBE

char LICENSE[] SECTION("license") = "Dual MIT/GPL";
#endif

#define INLINE static inline __attribute__((always_inline))

typedef struct {
	long counter;
} atomic_long_t;

#ifdef WITH_BCC
#include "types.h"
#else
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
#include "types.h"
#pragma clang attribute pop
#endif

#define READ_AS(type, address)                                            \
	({                                                                \
		type read_value;                                          \
		bpf_probe_read_kernel(&read_value, sizeof(type), address); \
		read_value;                                               \
	})
#define READ(field) READ_AS(typeof(field), &(field))
#define READ_COUNTER(field) READ_AS(u64, &(field))

#ifdef WITH_FENTRY
#define FENTRY(handler, section, call) \
	SECTION(section) int handler##_fentry(u64 *ctx) { call; return 0; }
#else
#define FENTRY(handler, section, call)
#endif

#ifdef WITH_KPROBE
#define KPROBE(handler, call) \
	SECTION("kprobe") int handler##_kprobe(u64 *ctx) { call; return 0; }
#else
#define KPROBE(handler, call)
#endif

#define ON_ENTRY_0(handler) \
	FENTRY(handler, "fentry", handler()) KPROBE(handler, handler())
#define ON_ENTRY_1(handler)                                \
	FENTRY(handler, "fentry", handler((void *)ctx[0])) \
	KPROBE(handler, handler((void *)ctx[REGISTER(0)]))
#define ON_ENTRY_2(handler, first, second)                                          \
	FENTRY(handler, "fentry", handler((void *)ctx[first], (void *)ctx[second])) \
	KPROBE(handler, handler((void *)ctx[REGISTER(first)], (void *)ctx[REGISTER(second)]))
/* A kretprobe cannot see arguments, so no exit handler takes any. */
#define ON_EXIT(handler) \
	FENTRY(handler, "fexit", handler()) KPROBE(handler, handler())
#define ON_TRACEPOINT(handler, ...) \
	SECTION("raw_tp") int handler##_tracepoint(u64 *ctx) { handler(__VA_ARGS__); return 0; }
