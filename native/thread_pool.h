// Parallel loops in which the caller is a worker, and no thread is ever waited for unless it holds a task.
//
// Each thread starts on a range of its own, so that it reads memory in one long stream, and then helps with the
// others' ranges. A worker that is asleep or has lost its core simply takes no part, which is why the pool does not
// collapse with more threads than cores.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <thread>
#include <vector>

namespace forerun {

class ThreadPool {
  public:
    // A worker spins for `spin_time` before it sleeps. Waking takes tens of microseconds, so that should be long enough
    // to bridge the Python between two steps.
    ThreadPool(int threads, std::chrono::microseconds spin_time);
    ~ThreadPool();

    int size() const { return static_cast<int>(ranges_.size()); }
    void use(int threads);  // the others sleep

    // Calls task(index, thread) for each index below `count`. Tasks must not throw.
    template <class Task>
    void run(int count, const Task& task) {
        dispatch(count, &task,
                 [](const void* self, int index, int thread) { (*static_cast<const Task*>(self))(index, thread); });
    }

  private:
    using Call = void (*)(const void*, int, int);

    struct alignas(128) Range {
        std::atomic<uint64_t> bounds;  // the next index in the low half, and the end in the high one
    };

    void dispatch(int count, const void* task, Call call);
    void take_tasks(int thread);
    void serve(int thread);
    void stop();

    std::vector<Range> ranges_;
    std::unique_ptr<std::vector<std::thread>> workers_;
    int process_;
    std::chrono::microseconds spin_time_;
    std::atomic<int> used_;
    alignas(128) std::atomic<uint32_t> generation_ = 0;
    std::atomic<bool> stopping_ = false;
    const void* task_ = nullptr;  // a thread reads these two only while it holds one of the loop's tasks
    Call call_ = nullptr;
    alignas(128) std::atomic<int> unfinished_ = 0;
};

}  // namespace forerun
