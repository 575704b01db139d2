// Clusters of CTAs, which reach each other's shared memory. A CTA must not end while another may still do that.
#pragma once
#include "ptx/pipeline.cuh"

// Every thread of the cluster calls this.
DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Orders ordinary accesses to another CTA's shared memory around an arrival there, or a wait for one.
DEVICE void fence_cluster() { asm volatile("fence.acq_rel.cluster;" ::: "memory"); }

// The same variable in the CTA of this rank.
template <class Value>
DEVICE Value& in_cta(Value& own, u32 rank) {
  Value* other;
  asm("mapa.u64 %0, %1, %2;" : "=l"(other) : "l"(&own), "r"(rank));
  return *other;
}

// Arrives on the same barrier in the CTA of this rank, in the lanes that are `active`.
DEVICE void arrive_in_cta(Barrier& own, u32 rank, bool active) {
  asm volatile(
      "{.reg .pred p; .reg .b32 other; setp.ne.u32 p, %2, 0; @p mapa.shared::cluster.u32 other, %0, %1;"
      " @p mbarrier.arrive.shared::cluster.b64 _, [other];}" ::"r"(shared_address(&own)),
      "r"(rank), "r"(u32{active})
      : "memory");
}
