// Sharing work among threads. No result may depend on how it is shared.
#pragma once
#include <omp.h>

#include "lookahead.h"
#include "memory.h"

namespace stereosr::INSTRUCTION_SET {

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
};

// Piece `index` of `count` items cut into `pieces` nearly equal ones.
INLINE Range piece(Index count, Index pieces, Index index) {
  const Index size = count / pieces, longer = count % pieces;
  return {index * size + min(index, longer), (index + 1) * size + min(index + 1, longer)};
}

// Hands out consecutive regions of a thread's scratch memory. With no memory it only adds up their sizes.
struct Arena {
  float* base = nullptr;
  Index used = 0;

  float* take(Index floats) {
    float* region = base ? base + used : nullptr;
    used += ceil_div(floats, kLineFloats) * kLineFloats;
    return region;
  }
};

// Hands out `count` items in pieces. Each thread works through its own stretch in order, which keeps its data in its
// cache from one kernel to the next, and then helps the others, since cores are seldom equally fast.
class Dealer {
 public:
  Dealer(Index count, int threads, Index grain)
      : count_(count),
        threads_(threads),
        size_(ceil_div(ceil_div(count, threads * kPieces), grain) * grain),
        taken_(threads * kLineFloats) {
    for (int thread = 0; thread < threads; thread++) *taken(thread) = 0;
  }

  template <class Body>
  void deal(int thread, Body body) const {
    for (int turn = 0; turn < threads_; turn++) {
      const int owner = (thread + turn) % threads_;
      const Range stretch = piece(count_, threads_, owner);
      for (Index begin;
           (begin = stretch.begin + __atomic_fetch_add(taken(owner), size_, __ATOMIC_RELAXED)) < stretch.end;) {
        body(Range{begin, min(begin + size_, stretch.end)});
      }
    }
  }

 private:
  static constexpr Index kPieces = 32;
  Index* taken(int thread) const { return reinterpret_cast<Index*>(taken_.data + thread * kLineFloats); }

  Index count_;
  int threads_;
  Index size_;
  Buffer taken_;
};

// Calls body(deal, arena) once on each thread, where deal(f) calls f(range) for that thread's pieces of the items.
template <class Body>
void on_each_thread(const Job& job, Index count, Index grain, Index scratch, Body body) {
  const int threads = clamp(ceil_div(count, grain), 1, job.threads);
  scratch = ceil_div(scratch, kLineFloats) * kLineFloats;
  const bool large = scratch > kOwnScratch;
  const Buffer memory(large ? threads * scratch : 0);
  const Dealer dealer(count, threads, grain);
  if (!large) require_own_scratch();
#pragma omp parallel num_threads(job.threads) if (threads > 1)
  {
    // The whole pool starts even for little work, because resizing it costs more than waking it.
    const int thread = omp_get_thread_num();
    float* own = thread >= threads ? nullptr : large ? memory.data + thread * scratch : own_scratch();
    // A thread that got no memory leaves its pieces to the others, of which the caller's has some.
    if (own) body([&](auto work) { dealer.deal(thread, work); }, Arena{own});
  }
}

// Calls body(range, arena) for pieces of `count` items, in multiples of `grain`, with `scratch` floats for each thread.
template <class Body>
void parallel_ranges(const Job& job, Index count, Index grain, Index scratch, Body body) {
  on_each_thread(job, count, grain, scratch,
                 [&](auto deal, Arena arena) { deal([&](Range range) { body(range, arena); }); });
}

// Calls body(task, arena) for each task.
template <class Body>
void parallel_for(const Job& job, Index tasks, Index scratch, Body body) {
  parallel_ranges(job, tasks, 1, scratch, [&](Range range, Arena arena) {
    for (Index task = range.begin; task < range.end; task++) body(task, arena);
  });
}

// Gives each thread a Worker(job, arguments, arena, shared...), which takes its scratch memory from the arena, and
// calls its run(task).
template <class Worker, class Arguments>
void run_workers(const Job& job, const Arguments& arguments, Index tasks, auto... shared) {
  Arena sizing;
  Worker(job, arguments, sizing, shared...);
  on_each_thread(job, tasks, 1, sizing.used, [&](auto deal, Arena arena) {
    Worker worker(job, arguments, arena, shared...);
    deal([&](Range range) {
      for (Index task = range.begin; task < range.end; task++) worker.run(task);
    });
  });
}

INLINE Index pixel_count(const Job& job) { return job.batch * job.height * job.width; }
INLINE int view_of_image(const Job& job, Index image) { return 2 * image >= job.batch; }
INLINE const float* of_view(Parameter parameter, int view) { return view ? parameter.right : parameter.left; }
INLINE bool differs(Parameter parameter) { return parameter.left != parameter.right; }

// Calls body(run, view) for runs of at most `longest` pixels, none of which spans both views.
template <class Body>
INLINE void for_runs(const Job& job, Range pixels, Index longest, Body body) {
  const Index boundary = ceil_div(job.batch, 2) * job.height * job.width;
  for (Index begin = pixels.begin, end; begin < pixels.end; begin = end) {
    end = min(begin + longest, begin < boundary ? min(boundary, pixels.end) : pixels.end);
    body(Range{begin, end}, int{begin >= boundary});
  }
}

// The items that partial sum number `task` covers, out of `count` for all views together.
INLINE Range items_of_partial(Partials partials, Index count, Index task) {
  const Index per_view = count / partials.views, start = task / partials.parts * per_view;
  const Range range = piece(per_view, partials.parts, task % partials.parts);
  return {start + range.begin, start + range.end};
}

}  // namespace stereosr::INSTRUCTION_SET
