#include <unordered_map>

#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace pymask::cpu {
namespace {

// Calls body(values, starts) for each sample, where values(i) reads its entry i.
template <class Body>
void for_each_sample(const StartJob& job, const Body& body) {
  const View& view = job.values;
  const int64_t bytes = int64_t(view.length) * sizeof(int32_t);
  for_each_piece(job.samples, 1, bytes, [&](int64_t sample, Span) {
    body([view, sample](int32_t i) { return load(view, sample, 0, i); },
         job.starts + sample * view.length);
  });
}

}  // namespace

void first_indices(const StartJob& job) {
  for_each_sample(job, [length = job.values.length](const auto& ids, int32_t* starts) {
    std::unordered_map<int64_t, int32_t> first_of;
    for (int32_t i = 0; i < length;) {
      if (first_of.size() % 4096 == 4095) loops::poll();
      const int64_t id = ids(i);
      const int32_t first = first_of.try_emplace(id, i).first->second;
      do starts[i++] = first;
      while (i < length && ids(i) == id);
    }
  });
}

void run_starts(const StartJob& job) {
  for_each_sample(job, [length = job.values.length](const auto& positions, int32_t* starts) {
    int32_t start = starts[0] = 0;
    for (int32_t i = 1; i < length; ++i) {
      starts[i] = start = follows(positions(i - 1), positions(i)) ? start : i;
    }
  });
}

}  // namespace pymask::cpu
