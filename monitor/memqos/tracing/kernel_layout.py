"""Where this kernel keeps the things that have moved, been renamed or changed shape."""

import mmap

from memqos.tracing.btf import Btf, Member
from memqos.tracing.records import Layout

WORD = 8
# What a correct kernel can take in one step past a line: two MGLRU batches and a 2 MiB folio.
OVERSHOOT_PAGES = 128 + 2 * 2**20 // mmap.PAGESIZE
_STATS = ("NR_ANON_MAPPED", "NR_FILE_PAGES", "NR_SHMEM")
# Their places in memcg_node_stat_items[], which BTF does not describe.
_COMPACT_STATS = (14, 16, 19)


def describe_kernel(btf: Btf) -> Layout:
    layout = Layout(overshoot_pages=OVERSHOOT_PAGES)
    layout.memory_subsys = WORD * btf.enum("cgroup_subsys_id")["memory_cgrp_id"]
    layout.lruvec_in_node = btf.members("mem_cgroup_per_node")["lruvec"].offset

    # "kernfs: Use RCU to access kernfs_node::parent" (in v6.15) renamed it.
    node = btf.members("kernfs_node")
    layout.kernfs_parent = (node.get("__parent") or node["parent"]).offset

    # "mm: multi-gen LRU: rename lru_gen_struct to lru_gen_folio" (in v6.3).
    if generations := btf.members("lruvec").get("lrugen"):
        fields = btf.members("lru_gen_folio") or btf.members("lru_gen_struct")
        layout.mglru_enabled = generations.offset + fields["enabled"].offset

    scan = btf.members("scan_control")
    layout.proactive_byte, layout.proactive_mask = _bit(scan.get("proactive"))
    layout.low_retry_byte, layout.low_retry_mask = _bit(scan.get("memcg_low_reclaim"))
    _describe_stats(btf, layout)
    return layout


def _bit(member: Member | None) -> tuple[int, int]:
    return (member.offset, 1 << member.bit_offset % 8) if member else (0, 0)


def _describe_stats(btf: Btf, layout: Layout) -> None:
    stats = btf.members("mem_cgroup")["vmstats"]
    layout.stats = stats.offset
    # "memcg: extract memcg_vmstats from struct mem_cgroup" (in v6.1).
    layout.stats_indirect = btf.is_pointer(stats)
    # A plain array until "mm: memcontrol: switch to rstat" (in v5.13).
    layout.stats_batched = btf.is_array(stats)

    items = btf.enum("node_stat_item")
    start, indices = 0, tuple(items[name] for name in _STATS)
    if state := btf.members("memcg_vmstats").get("state"):
        start = state.offset
        # "memcg: reduce memory for the lruvec and memcg stats" (in v6.10) keeps only a subset.
        if btf.size(state.type_id) != WORD * btf.enum("memcg_stat_item")["MEMCG_NR_STAT"]:
            indices = _COMPACT_STATS
    layout.stat_anon, layout.stat_file, layout.stat_shmem = (start + WORD * i for i in indices)
