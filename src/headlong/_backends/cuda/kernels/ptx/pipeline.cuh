// mbarriers, and the producer-consumer pipelines that are built on them.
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
    if constexpr (CAPABILITY < 90) {
      __syncwarp();  // as `elect.sync` does
      if (lane_index() == 0) arrive();
      return;
    }
    asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(
                     shared_address(this))
                 : "memory");
  }

  // Arrives, and holds the phase open until TMA has delivered `bytes` more.
  DEVICE void expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // The same, without arriving. An `arrive` or `expect` must follow: nothing keeps `arrive_after_gathers` from
  // overtaking this, and so ending the phase before the bytes have come.
  DEVICE void hold(int bytes) {
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Arrives once all this thread's cp.async gathers have landed. That orders none of its other writes. Without `noinc`
  // no arrival would be needed for it, but compute-sanitizer's synccheck then hangs.
  DEVICE void arrive_after_gathers() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Whether `wait` would return at once. If so, this orders what follows as `wait` does.
  DEVICE bool test_wait(u32 parity) {
    u32 over;
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(over)
                 : "r"(shared_address(this)), "r"(parity)
                 : "memory");
    return over;
  }

  // Waits for the end of the phase with this parity. On a new barrier, phase 1 counts as over.
  DEVICE void wait(u32 parity) {
    if constexpr (CAPABILITY < 90) {  // which cannot suspend a thread on a barrier
      while (!test_wait(parity)) __nanosleep(20);
      return;
    }
    asm volatile(
        "{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra DONE; bra AGAIN; DONE:}" ::
            "r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// The barriers of STAGES buffers. A `stage` counts up from 0 for the CTA's life, and lives in buffer `index(stage)`.
//
// Each consumer is a whole warp. With EVERY_LANE all its lanes arrive, and not one for them all. That orders no more,
// but compute-sanitizer's racecheck follows only a thread's own arrivals.
template <int STAGES, bool EVERY_LANE = false>
struct Pipeline {
  Barrier full[STAGES], empty[STAGES];

  static DEVICE u32 index(u32 stage) { return stage % STAGES; }
  static DEVICE u32 parity(u32 stage) { return stage / STAGES % 2; }

  DEVICE void initialise(int consumers, int producers = 1) {
    for (int stage = 0; stage < STAGES; stage++) {
      full[stage].initialise(producers);
      empty[stage].initialise(EVERY_LANE ? 32 * consumers : consumers);
    }
  }

  // The producer's side: waits until the stage's buffer is free, and returns the barrier to arrive on when it is full.
  DEVICE Barrier& acquire(u32 stage) {
    empty[index(stage)].wait(parity(stage) ^ 1);
    return full[index(stage)];
  }

  // The consumers' side. Each releases a stage once.
  DEVICE void wait(u32 stage) { full[index(stage)].wait(parity(stage)); }
  DEVICE bool is_full(u32 stage) { return full[index(stage)].test_wait(parity(stage)); }
  DEVICE void release(u32 stage) { EVERY_LANE ? empty[index(stage)].arrive() : empty[index(stage)].arrive_as_warp(); }
};

// Makes this thread's writes to shared memory, new barriers among them, visible to TMA and to wgmma.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Likewise for a whole warp, before one lane arrives for it.
DEVICE void fence_async_proxy_as_warp() {
  fence_async_proxy();
  __syncwarp();
}

// Every thread of a persistent kernel calls this between setting up the barriers and taking its role. Unless it
// `waits`, the thread needs a `pdl_wait` of its own.
DEVICE void finish_set_up(bool waits = true) {
  fence_async_proxy();
  __syncthreads();
  if (waits) pdl_wait();
}

// Set a warpgroup's registers per thread. All its warps must call these together.
template <int REGISTERS>
DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// A named barrier of COUNT threads, in whole warps. `__syncthreads` has number 0. Unlike an mbarrier it does not wait
// for its turn at shared memory.
template <int NUMBER, int COUNT>
DEVICE void named_barrier_sync() {
  asm volatile("bar.sync %0, %1;" ::"n"(NUMBER), "n"(COUNT) : "memory");
}

// Likewise, and true in all those threads if `vote` is in any.
template <int NUMBER, int COUNT>
DEVICE bool named_barrier_any(bool vote) {
  u32 any;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, %2, %3, p; selp.u32 %0, 1, 0, p;}"
               : "=r"(any)
               : "r"(u32{vote}), "n"(NUMBER), "n"(COUNT)
               : "memory");
  return any;
}
