// Barriers in shared memory, and the rings of buffers that they guard.
#pragma once
#include "common.cuh"

struct Barrier {
  u64 state;

  DEVICE void initialise(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // One arrival for a whole warp. Predicated, since a branch would split the warp between two wgmma instructions.
  DEVICE void arrive_as_warp() {
    asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(
                     shared_address(this))
                 : "memory");
  }

  // Arrives, and holds the phase open until the copy engine has delivered `bytes` more.
  DEVICE void expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Arrives once all that this thread has gathered is there. That orders none of its other writes. Without `noinc` no
  // arrival would be needed for it, but compute-sanitizer's synccheck then hangs.
  DEVICE void arrive_after_gathers() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Whether `wait` would return at once. If so, this orders what follows as `wait` does.
  DEVICE bool is_over(u32 parity) {
    u32 over;
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(over)
                 : "r"(shared_address(this)), "r"(parity)
                 : "memory");
    return over;
  }

  // Waits for the end of the phase with this parity. On a new barrier, phase 1 counts as over.
  DEVICE void wait(u32 parity) {
    asm volatile(
        "{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra DONE; bra AGAIN; DONE:}" ::
            "r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// The barriers of STAGES buffers that some warps or threads fill and others read. Items are numbered from 0 for the
// life of the block, and item n lives in buffer `stage(n)`.
//
// Each reader is a whole warp. With EVERY_LANE all its lanes arrive, and not one for them all. That orders no more, but
// compute-sanitizer's racecheck follows only a thread's own arrivals.
template <int STAGES, bool EVERY_LANE = false>
struct Ring {
  Barrier full[STAGES], empty[STAGES];

  static DEVICE u32 stage(u32 item) { return item % STAGES; }
  static DEVICE u32 parity(u32 item) { return item / STAGES % 2; }

  DEVICE void initialise(int readers, int fillers = 1) {
    for (int index = 0; index < STAGES; index++) {
      full[index].initialise(fillers);
      empty[index].initialise(EVERY_LANE ? 32 * readers : readers);
    }
  }

  // The filling side: waits until the item's buffer is free, and gives the barrier to arrive on when it is filled.
  DEVICE Barrier& acquire(u32 item) {
    empty[stage(item)].wait(parity(item) ^ 1);
    return full[stage(item)];
  }

  // The reading side. Each reader releases an item once.
  DEVICE void wait(u32 item) { full[stage(item)].wait(parity(item)); }
  DEVICE bool holds(u32 item) { return full[stage(item)].is_over(parity(item)); }
  DEVICE void release(u32 item) { EVERY_LANE ? empty[stage(item)].arrive() : empty[stage(item)].arrive_as_warp(); }
};

// Makes this thread's writes to shared memory, new barriers among them, visible to the copy engine and to wgmma.
DEVICE void publish_to_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Likewise for a whole warp, before one lane arrives for it.
DEVICE void publish_as_warp() {
  publish_to_copy_engine();
  __syncwarp();
}

// Every thread of a persistent kernel calls this between setting up the barriers and taking its role.
DEVICE void finish_set_up() {
  publish_to_copy_engine();
  __syncthreads();
  await_earlier_kernels();
}

// A warpgroup's share of the block's registers, a thread. All its warps must call these together.
template <int REGISTERS>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
