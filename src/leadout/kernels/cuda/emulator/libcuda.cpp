// A stand-in for NVIDIA's driver library, over the emulator. NVIDIA's own bindings call it, so the
// code that drives a real GPU runs unchanged.
//
// Work waits in its stream until the host waits for it. A module's image is the path of a shared
// library. Pointers, handles and enumerations have the sizes that cuda.h gives them.
#include <dlfcn.h>

#include <cstdio>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "guarded.h"
#include "threads.h"

// The GPU that is emulated, and counts of what it did. See Card in __init__.py.
struct Card {
  int64_t driver_version = 13000, devices = 1, capability = 86, processors = 4;
  int64_t shared_bytes = 99 << 10, memory = int64_t{8} << 30;
  int64_t fails = 0, flips_bits = 0;
  int64_t used = 0, most_used = 0, launches = 0, graph_launches = 0, waits = 0, bytes_to_host = 0;
  int64_t bytes_to_gpu = 0, pinned = 0;
};
extern "C" {
Card emulated_card;
}

namespace {

using namespace emulator;

enum Result {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNoDevice = 100,
  kInvalidImage = 200,
  kInvalidContext = 201,
  kNotFound = 500,
  kNotReady = 600,
  kIllegalAddress = 700,
  kAlreadyPinned = 712,
  kLaunchFailed = 719,
  kNotWhileCapturing = 900
};

using Work = std::vector<std::function<Result()>>;

struct Stream {
  std::deque<std::function<Result()>> queued;
  size_t started = 0;  // of all the work that it has ever been given
  std::unique_ptr<Work> captured;
};

struct Event {
  Stream* stream = nullptr;
  size_t place = 0;  // in that stream's work
  int64_t launches = 0;
};

struct Function {
  const Kernel* kernel;
  unsigned most_shared_bytes = 48 << 10;
};

struct LaunchConfig {
  Index blocks, threads;
  unsigned shared_bytes;
  Stream* stream;
};

Card& card = emulated_card;
std::mutex calls;
std::map<uintptr_t, Guarded*> allocations;
std::map<uintptr_t, std::unique_ptr<Guarded>> host_allocations;
std::map<uintptr_t, uintptr_t> pinned;  // the ends of ranges, by their starts
thread_local int contexts;

// Runs one call of the API, which needs a context on the calling thread.
template <class Call>
Result in_context(Call call) {
  std::lock_guard lock(calls);
  return contexts ? call() : kInvalidContext;
}

bool is_allocated(const void* start, size_t bytes) {
  auto after = allocations.upper_bound(uintptr_t(start));
  if (after == allocations.begin()) return false;
  auto [address, memory] = *--after;
  return uintptr_t(start) + bytes <= address + memory->size();
}

Result enqueue(Stream* stream, std::function<Result()> work) {
  stream->captured ? stream->captured->push_back(std::move(work))
                   : stream->queued.push_back(std::move(work));
  return kSuccess;
}

// A failure drops the rest of the stream's work.
Result run_until(Stream* stream, size_t place) {
  Result result = kSuccess;
  while (!stream->queued.empty() && (result || stream->started < place)) {
    auto work = std::move(stream->queued.front());
    stream->queued.pop_front(), ++stream->started;
    if (!result) result = work();
  }
  return result;
}

Result finish(Stream* stream) {
  if (stream->captured) return kNotWhileCapturing;
  card.waits += !stream->queued.empty();
  return run_until(stream, SIZE_MAX);
}

}  // namespace

extern "C" {

Result cuInit(unsigned) { return card.devices ? kSuccess : kNoDevice; }
Result cuDriverGetVersion(int* version) { return *version = int(card.driver_version), kSuccess; }
Result cuDeviceGetCount(int* count) { return *count = int(card.devices), kSuccess; }
Result cuDeviceGet(int* device, int index) { return *device = index, kSuccess; }
Result cuDeviceGetUuid(char* uuid, int device) { return std::memset(uuid, device, 16), kSuccess; }
Result cuDeviceGetName(char* name, int length, int) {
  return std::snprintf(name, size_t(length), "an emulated GPU"), kSuccess;
}

Result cuDeviceGetAttribute(int* value, int attribute, int) {
  const std::map<int, int64_t> known = {{16, card.processors},
                                        {75, card.capability / 10},
                                        {76, card.capability % 10},
                                        {97, card.shared_bytes}};
  return known.contains(attribute) ? *value = int(known.at(attribute)), kSuccess : kInvalidValue;
}

Result cuDevicePrimaryCtxRetain(void** context, int) { return *context = &card, kSuccess; }
Result cuCtxPushCurrent(void* context) {
  return context == &card ? ++contexts, kSuccess : kInvalidContext;
}
Result cuCtxPopCurrent(void** context) {
  return in_context([&] { return --contexts, *context = &card, kSuccess; });
}

Result cuStreamCreate(Stream** stream, unsigned) {
  return in_context([&] { return *stream = new Stream, kSuccess; });
}
Result cuStreamSynchronize(Stream* stream) {
  return in_context([&] { return finish(stream); });
}

Result cuMemGetInfo(size_t* free, size_t* total) {
  return in_context([&] {
    return *total = card.memory, *free = std::max<int64_t>(card.memory - card.used, 0), kSuccess;
  });
}

Result cuMemAlloc(uintptr_t* address, size_t bytes) {
  return in_context([&] {
    if (bytes == 0) return kInvalidValue;
    if (card.used + int64_t(bytes) > card.memory) return kOutOfMemory;
    try {
      auto* memory = new Guarded(bytes);
      allocations[*address = uintptr_t(memory->data())] = memory;
    } catch (const std::bad_alloc&) {
      return kOutOfMemory;
    }
    card.most_used = std::max(card.most_used, card.used += bytes);
    return kSuccess;
  });
}

// It does not wait, so queued work that still uses the memory faults.
Result cuMemFree(uintptr_t address) {
  return in_context([&] {
    auto entry = allocations.extract(address);
    if (!entry) return kInvalidValue;
    std::unique_ptr<Guarded> memory(entry.mapped());
    card.used -= memory->size();
    return memory->is_intact() ? kSuccess : kIllegalAddress;
  });
}

// As with a real driver, ordinary host memory has been read or written when a copy's call returns.
// The driver's own host memory is written only when the stream gets there.
Result cuMemcpyHtoDAsync(uint8_t* to, const uint8_t* from, size_t bytes, Stream* stream) {
  return in_context([&] {
    if (stream->captured) return kNotWhileCapturing;
    if (!is_allocated(to, bytes)) return kInvalidValue;
    card.bytes_to_gpu += bytes;
    return enqueue(stream, [to, staged = std::vector(from, from + bytes)] {
      return std::ranges::copy(staged, to), kSuccess;
    });
  });
}

Result cuMemcpyDtoHAsync(uint8_t* to, const uint8_t* from, size_t bytes, Stream* stream) {
  return in_context([&] {
    if (!is_allocated(from, bytes)) return kInvalidValue;
    auto copy = [=] {
      std::memcpy(to, from, bytes), card.bytes_to_host += bytes;
      return to[0] ^= uint8_t(card.flips_bits), kSuccess;
    };
    auto after = host_allocations.upper_bound(uintptr_t(to));
    if (after != host_allocations.begin() &&
        uintptr_t(to) < std::prev(after)->first + std::prev(after)->second->size())
      return std::memset(to, 0xff, bytes), enqueue(stream, copy);
    Result result = finish(stream);
    return result ? result : copy();
  });
}

Result cuMemcpyDtoDAsync(uint8_t* to, const uint8_t* from, size_t bytes, Stream* stream) {
  return in_context([&] {
    if (!is_allocated(to, bytes) || !is_allocated(from, bytes)) return kInvalidValue;
    return enqueue(stream, [=] { return std::memcpy(to, from, bytes), kSuccess; });
  });
}

Result cuMemsetD8Async(uint8_t* to, unsigned char value, size_t bytes, Stream* stream) {
  return in_context([&] {
    if (!is_allocated(to, bytes)) return kInvalidValue;
    return enqueue(stream, [=] { return std::memset(to, value, bytes), kSuccess; });
  });
}

Result cuModuleLoadData(void** module, const char* path) {
  return in_context([&] { return (*module = dlopen(path, RTLD_NOW)) ? kSuccess : kInvalidImage; });
}

Result cuModuleGetFunction(Function** function, void* module, const char* name) {
  return in_context([&] {
    auto* kernel = static_cast<const Kernel*>(dlsym(module, "emulated_kernel"));
    return kernel && name == std::string("run") ? *function = new Function{kernel},
                                                  kSuccess : kNotFound;
  });
}

Result cuFuncSetAttribute(Function* function, int attribute, int value) {
  constexpr int kMostSharedBytes = 8;
  if (attribute != kMostSharedBytes || value > card.shared_bytes) return kInvalidValue;
  return function->most_shared_bytes = unsigned(value), kSuccess;
}

Result cuLaunchKernelEx(const LaunchConfig* config, Function* function, uint8_t** parameters,
                        void**) {
  return in_context([&] {
    auto [blocks, threads, shared, stream] = *config;
    const Kernel& kernel = *function->kernel;
    bool fits = blocks.x && blocks.y && blocks.z && blocks.y <= 65535 && blocks.z <= 65535 &&
                threads.x && threads.x % 32 == 0 && threads.x <= kernel.most_threads &&
                threads.y * threads.z == 1 && shared <= function->most_shared_bytes &&
                kernel.argument_bytes <= 4096;
    if (!fits) return kInvalidValue;
    std::vector arguments(*parameters, *parameters + kernel.argument_bytes);
    return enqueue(stream, [=, &kernel] {
      ++card.launches;
      if (card.fails) return kLaunchFailed;
      const char* rule = launch(kernel, blocks, threads.x, shared, arguments.data());
      if (rule) std::fprintf(stderr, "emulator: %s\n", rule);
      return rule ? kIllegalAddress : kSuccess;
    });
  });
}

Result cuStreamBeginCapture(Stream* stream, int) {
  return in_context([&] {
    return stream->captured ? kNotWhileCapturing
                            : (stream->captured = std::make_unique<Work>(), kSuccess);
  });
}
Result cuStreamEndCapture(Stream* stream, Work** graph) {
  return in_context(
      [&] { return (*graph = stream->captured.release()) ? kSuccess : kInvalidValue; });
}
Result cuGraphInstantiateWithFlags(Work** executable, Work* graph, unsigned long long) {
  return in_context([&] { return *executable = new Work(*graph), kSuccess; });
}
Result cuGraphLaunch(Work* executable, Stream* stream) {
  return in_context([&] {
    for (const auto& work : *executable) enqueue(stream, work);
    return ++card.graph_launches, kSuccess;
  });
}
Result cuGraphDestroy(Work* graph) { return delete graph, kSuccess; }
Result cuGraphExecDestroy(Work* executable) { return delete executable, kSuccess; }

Result cuEventCreate(Event** event, unsigned) { return *event = new Event, kSuccess; }
Result cuEventDestroy(Event* event) { return delete event, kSuccess; }

Result cuEventRecord(Event* event, Stream* stream) {
  return in_context([&] {
    if (stream->captured) return kNotWhileCapturing;
    event->stream = stream, event->place = stream->started + stream->queued.size() + 1;
    return enqueue(stream, [=] { return event->launches = card.launches, kSuccess; });
  });
}

Result cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  return in_context([&] {
    return enqueue(stream, [then = *event] {
      return then.stream ? run_until(then.stream, then.place) : kSuccess;
    });
  });
}

// Each launch is said to take a millisecond.
Result cuEventElapsedTime(float* time, Event* start, Event* end) {
  for (Event* event : {start, end})
    if (!event->stream || event->stream->started < event->place) return kNotReady;
  return *time = float(end->launches - start->launches), kSuccess;
}

Result cuMemAllocHost(void** address, size_t bytes) {
  return in_context([&] {
    auto memory = std::make_unique<Guarded>(bytes);
    *address = memory->data();
    return host_allocations[uintptr_t(*address)] = std::move(memory), kSuccess;
  });
}

Result cuMemFreeHost(uintptr_t address) {
  std::lock_guard lock(calls);
  return host_allocations.erase(address) ? kSuccess : kInvalidValue;
}

Result cuMemHostRegister(uintptr_t address, size_t bytes, unsigned) {
  return in_context([&] {
    auto after = pinned.lower_bound(address + bytes);
    if (after != pinned.begin() && std::prev(after)->second > address) return kAlreadyPinned;
    return pinned[address] = address + bytes, card.pinned += bytes, kSuccess;
  });
}

Result cuMemHostUnregister(uintptr_t address) {
  return in_context([&] {
    auto entry = pinned.extract(address);
    return entry ? card.pinned -= entry.mapped() - address, kSuccess : kInvalidValue;
  });
}

// The bindings find every other function through this one.
Result cuGetProcAddress_v2(const char* name, void** function, int, uint64_t, int*) {
  static void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  return (*function = dlsym(library, name)) ? kSuccess : kNotFound;
}

}  // extern "C"
