#include "products.h"

#include <algorithm>

#include "checks.h"

namespace leadout {

Linear::Linear(std::shared_ptr<Matrix> weights, std::vector<float> values)
    : matrix(std::move(weights)), bias(std::move(values)) {
  pad(bias, outputs(), true);
}

void multiply_all(Cpu& cpu, std::span<const Multiplication> jobs) {
  int panels = 0;
  for (const Multiplication& job : jobs) panels += blocks_in(job.layer->outputs());
  // Small tasks keep the threads level. Many rows want several panels to share their activations.
  auto panels_per_task = [&](const Multiplication& job) {
    if (job.in.count > kManyRows) return std::clamp(panels / (4 * cpu.pool.size()), 1, 8);
    return int(std::max<size_t>(1, 32768 / job.layer->matrix->weights().panel_bytes));
  };
  std::vector<int> first_tasks{0};
  for (const Multiplication& job : jobs) {
    int together = panels_per_task(job), own = job.in.count ? blocks_in(job.layer->outputs()) : 0;
    first_tasks.push_back(first_tasks.back() + (own + together - 1) / together);
  }
  cpu.pool.run(first_tasks.back(), [&](int task, int) {
    size_t index = std::ranges::upper_bound(first_tasks, task) - first_tasks.begin() - 1;
    const Multiplication& job = jobs[index];
    int together = panels_per_task(job), first = (task - first_tasks[index]) * together;
    cpu.kernels.multiply(job.layer->matrix->weights(), or_null(job.layer->bias), job.in,
                         job.quantized, job.out, first,
                         std::min(first + together, blocks_in(job.layer->outputs())));
  });
}

}  // namespace leadout
