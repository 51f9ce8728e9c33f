#include "thread_pool.h"

#ifndef _WIN32
#include <unistd.h>
#endif

#include <chrono>
#include <stdexcept>
#include <string>
#include <system_error>

namespace forerun {
namespace {

int this_process() {
#ifdef _WIN32
    return 0;  // nothing forks there
#else
    return getpid();
#endif
}

// Spins for a few microseconds at most, then offers the core to any thread that has work to do.
bool spin_until(auto done) {
    for (int i = 0; i < 64; ++i) {
        if (done()) return true;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("isb");
#endif
    }
    std::this_thread::yield();
    return done();
}

}  // namespace

ThreadPool::ThreadPool(int threads, std::chrono::microseconds spin_time)
    : ranges_(threads),
      workers_(std::make_unique<std::vector<std::thread>>()),
      process_(this_process()),
      spin_time_(spin_time),
      used_(threads) {
    try {
        for (int thread = 1; thread < threads; ++thread) workers_->emplace_back([this, thread] { serve(thread); });
    } catch (const std::system_error& error) {
        stop();
        throw std::invalid_argument("cannot start " + std::to_string(threads) + " threads: " + error.what());
    }
}

ThreadPool::~ThreadPool() {
    if (this_process() == process_) {
        stop();
    } else {
        (void)workers_.release();  // a forked child has the handles, but no threads to join
    }
}

void ThreadPool::use(int threads) {
    if (used_.exchange(threads) != threads) used_.notify_all();
}

void ThreadPool::stop() {
    use(size());
    stopping_ = true;
    ++generation_;
    generation_.notify_all();
    for (std::thread& worker : *workers_) worker.join();
}

void ThreadPool::dispatch(int count, const void* task, Call call) {
    const uint64_t threads = used_.load(std::memory_order_relaxed);
    if (count <= 1 || threads == 1) {
        for (int index = 0; index < count; ++index) call(task, index, 0);
        return;
    }
    task_ = task;
    call_ = call;
    unfinished_.store(count, std::memory_order_relaxed);
    for (uint64_t thread = 0; thread < threads; ++thread) {
        const uint64_t begin = count * thread / threads, end = count * (thread + 1) / threads;
        ranges_[thread].bounds.store(end << 32 | begin, std::memory_order_release);
    }
    ++generation_;
    generation_.notify_all();
    take_tasks(0);
    while (!spin_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
    }
}

void ThreadPool::take_tasks(int thread) {
    int finished = 0;
    for (int turn = 0; turn < size(); ++turn) {
        std::atomic<uint64_t>& bounds = ranges_[(thread + turn) % size()].bounds;
        uint64_t seen = bounds.load(std::memory_order_relaxed);
        while (static_cast<uint32_t>(seen) < seen >> 32) {
            // The owner takes from the front and helpers from the back, which leaves the owner's stream whole.
            const uint64_t rest = turn == 0 ? seen + 1 : seen - (uint64_t{1} << 32);
            if (!bounds.compare_exchange_weak(seen, rest, std::memory_order_acquire, std::memory_order_relaxed))
                continue;
            call_(task_, static_cast<int>(turn == 0 ? static_cast<uint32_t>(seen) : rest >> 32), thread);
            ++finished;
            seen = rest;
        }
    }
    if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void ThreadPool::serve(int thread) {
    for (uint32_t served = 0;;) {
        for (int used; thread >= (used = used_);) used_.wait(used);
        const auto deadline = std::chrono::steady_clock::now() + spin_time_;
        while (!spin_until([&] { return generation_.load(std::memory_order_relaxed) != served; })) {
            if (std::chrono::steady_clock::now() > deadline) generation_.wait(served);
        }
        served = generation_;
        if (stopping_) return;
        take_tasks(thread);
    }
}

}  // namespace forerun
