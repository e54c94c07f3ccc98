// Sharing work among threads. No result may depend on how it is shared.
#pragma once
#include <omp.h>

#include "memory.h"
#include "simd.h"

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
    used += ceil_div(floats, 16) * 16;
    return region;
  }
};

// Calls body(range, arena) once on each thread, with its share of `count` items and `scratch` floats of its own.
template <class Body>
void parallel_ranges(const Job& job, Index count, Index scratch, Body body) {
  const int threads = clamp(count, 1, job.threads);
  scratch = ceil_div(scratch, 16) * 16;
  const Buffer memory(threads * scratch);
#pragma omp parallel num_threads(job.threads) if (threads > 1)
  {
    // The whole pool starts even for little work, because resizing it costs more than waking it.
    const int thread = omp_get_thread_num(), workers = min(threads, omp_get_num_threads());
    if (thread < workers) body(piece(count, workers, thread), Arena{memory.data + thread * scratch});
  }
}

// Calls body(task, arena) for each task.
template <class Body>
void parallel_for(const Job& job, Index tasks, Index scratch, Body body) {
  parallel_ranges(job, tasks, scratch, [&](Range range, Arena arena) {
    for (Index task = range.begin; task < range.end; task++) body(task, arena);
  });
}

// Gives each thread a Worker(job, arguments, arena), which takes its scratch memory there, and calls its run(task).
template <class Worker, class Arguments>
void run_workers(const Job& job, const Arguments& arguments, Index tasks) {
  Arena sizing;
  Worker(job, arguments, sizing);
  parallel_ranges(job, tasks, sizing.used, [&](Range range, Arena arena) {
    Worker worker(job, arguments, arena);
    for (Index task = range.begin; task < range.end; task++) worker.run(task);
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
