#include "products.h"

#include <algorithm>

#include "checks.h"

namespace leadout {

Linear::Linear(std::shared_ptr<Matrix> weights, std::vector<float> values)
    : matrix(std::move(weights)), bias(std::move(values)) {
  pad(bias, outputs(), true);
}

Split::Split(const Weights& weights, int rows) {
  constexpr size_t kLeastWork = 32768;  // bytes of weights, times rows
  panels_per_task =
      int(std::max<size_t>(1, kLeastWork / (weights.panel_bytes * std::max(rows, 1))));
  tasks = rows > 0 ? (blocks_in(weights.outputs) + panels_per_task - 1) / panels_per_task : 0;
}

void multiply_all(Cpu& cpu, std::span<const Multiplication> jobs) {
  struct Share {
    Weights weights;
    const float* bias;
    int panels_per_task, first_task, last_task;
  };
  std::vector<Share> shares;
  shares.reserve(jobs.size());
  int tasks = 0;
  for (const Multiplication& job : jobs) {
    const Weights& weights = job.layer->matrix->weights();
    Split split(weights, job.in.count);
    shares.push_back(
        {weights, or_null(job.layer->bias), split.panels_per_task, tasks, tasks + split.tasks});
    tasks += split.tasks;
  }
  cpu.pool.run_ranges(tasks, [&](int first, int last, int) {
    for (auto share = std::ranges::upper_bound(shares, first, {}, &Share::last_task); first < last;
         first = share++->last_task) {
      const Multiplication& job = jobs[share - shares.begin()];
      auto panel = [&](int task) {
        return std::min((task - share->first_task) * share->panels_per_task,
                        blocks_in(share->weights.outputs));
      };
      if (job.in.count)
        cpu.kernels.multiply(share->weights, share->bias, job.in, job.quantized, job.out,
                             panel(first), panel(last));
    }
  });
}

}  // namespace leadout
