// Paged causal attention.
//
// A job is some rows of one span against one key head: each page is read once for all those rows and all the query
// heads that share the key head. Every segment gives a partial result, and these are merged in order. The segments of
// a job may go to different threads, or not, with the same bits.
#include <algorithm>
#include <atomic>
#include <utility>

#include "operations.h"

namespace forerun {
namespace {

constexpr int kJobQueries = 48;  // their scores for a segment fill the first-level cache

struct Job {
    const Span* span;
    int head;
    int row, index, rows;  // the first row's place in the step and in its sequence, and how many
    int segments;
    size_t partials = 0;  // where in the shared scratch, if the job is split
    int unfinished = 1;
};

struct Task {
    int job;
    int first_segment, end_segment;
};

class Attention {
  public:
    Attention(const Buffer& query, const Buffer& key, const Buffer& value, AttentionShape shape, Buffer& out,
              size_t& page_bytes)
        : query_(query), key_(key), value_(value), out_(out), shape_(shape), offset_(page_bytes) {
        require(shape.head_size > 0 && key.width % shape.head_size == 0 && query.width % key.width == 0 &&
                    value.width == key.width && out.width == query.width,
                "attention's heads do not fit");
        heads_ = key.width / shape.head_size;
        group_ = query.width / key.width;
        job_rows_ = std::max(1, kJobQueries / group_);
        padded_size_ = round_up(shape.head_size, 16);
        partial_size_ = kHeader + padded_size_;
        key_bytes_ = shape.keys->page_bytes(shape.head_size);
        head_bytes_ = key_bytes_ + shape.values->page_bytes(shape.head_size);
        page_bytes += heads_ * head_bytes_;
    }

    void operator()(Step& step) {
        step.pool.run(heads_, [&](int head, int) { store(step, head); });
        const bool split = plan(step);
        step.pool.run(static_cast<int>(tasks_.size()), [&](int index, int thread) {
            Job& job = jobs_[tasks_[index].job];
            float* scratch = step.scratch<float>(thread);
            float* partials = split ? step.shared_scratch.data<float>() + job.partials : scratch + working_size();
            attend(step, index, scratch, partials);
            if (std::atomic_ref(job.unfinished).fetch_sub(1, std::memory_order_acq_rel) == 1)
                merge(step, job, partials);
        });
    }

  private:
    static constexpr size_t kHeader = sizeof(Partial) / sizeof(float);

    // A head's keys in the page that holds a token. Its values follow.
    uint8_t* cells(const Step& step, const Span& span, int head, int index) const {
        return step.kv_pool.data() + span.pages[index / kPageTokens] * step.page_bytes + offset_ + head * head_bytes_;
    }

    void store(const Step& step, int head) const {
        const int size = shape_.head_size;
        int row = 0;
        for (const Span& span : step.batch->spans) {
            for (int index = span.start; index < span.start + span.rows; ++index, ++row) {
                uint8_t* keys = cells(step, span, head, index);
                shape_.keys->store_key(key_.row(row) + head * size, size, keys, index % kPageTokens);
                shape_.values->store_value(value_.row(row) + head * size, size, keys + key_bytes_, index % kPageTokens);
            }
        }
    }

    // Floats that a task needs for its queries, their scores and how much each may see.
    size_t working_size() const { return align_up(job_rows_ * group_ * (padded_size_ + kSegment + 1), 16); }
    size_t partials_size(const Job& job) const { return partial_size_ * job.segments * job.rows * group_; }

    // Returns whether the jobs are split, which they are when too few to keep the threads evenly busy.
    bool plan(Step& step) {
        jobs_.clear();
        tasks_.clear();
        for (int head = 0; head < heads_; ++head) {
            int row = 0;
            for (const Span& span : step.batch->spans) {
                for (int done = 0; done < span.rows; done += job_rows_) {
                    const int rows = std::min(job_rows_, span.rows - done), index = span.start + done;
                    jobs_.push_back({&span, head, row + done, index, rows, divide_up(index + rows, kSegment)});
                }
                row += span.rows;
            }
        }
        const bool split = std::ssize(jobs_) < 16 * step.pool.size();
        size_t partials = 0;
        for (int index = 0; Job& job : jobs_) {
            if (split) {
                job.partials = std::exchange(partials, partials + partials_size(job));
                job.unfinished = job.segments;
                for (int segment = 0; segment < job.segments; ++segment)
                    tasks_.push_back({index, segment, segment + 1});
            } else {
                partials = std::max(partials, partials_size(job));
                tasks_.push_back({index, 0, job.segments});
            }
            ++index;
        }
        if (split) step.shared_scratch.reserve(partials * sizeof(float));
        step.reserve_thread_scratch((working_size() + (split ? 0 : partials)) * sizeof(float));
        return split;
    }

    // Fills partials[segment][query] for the task's segments. Queries are ordered by row, then by head.
    void attend(const Step& step, size_t task_index, float* scratch, float* partials) const {
        const Task& task = tasks_[task_index];
        const Job& job = jobs_[task.job];
        const int size = shape_.head_size, count = job.rows * group_, length = job.index + job.rows;
        float *queries = scratch, *scores = queries + count * padded_size_;
        int* visible = reinterpret_cast<int*>(scores + count * kSegment);
        for (int q = 0; q < count; ++q) {
            const float* from = query_.row(job.row + q / group_) + (job.head * group_ + q % group_) * size;
            std::transform(from, from + size, queries + q * padded_size_,
                           [scale = shape_.scale](float x) { return x * scale; });
        }
        const Task& next = tasks_[std::min(task_index + 1, tasks_.size() - 1)];
        const uint8_t* next_task_keys =
            cells(step, *jobs_[next.job].span, jobs_[next.job].head, next.first_segment * kSegment);

        for (int segment = task.first_segment; segment < task.end_segment; ++segment) {
            const int begin = segment * kSegment, end = std::min(begin + kSegment, length);
            float* results = partials + partial_size_ * segment * count;
            const auto keys = [&](int index) { return cells(step, *job.span, job.head, index); };
            const auto first_to_see = [&](int index) { return std::max(0, index - job.index) * group_; };
            const auto visit_pages = [&](auto kernel, size_t part, float* vectors, size_t stride,
                                         const uint8_t* afterwards) {
                for (int index = begin; index < end; index += kPageTokens) {
                    const int q = first_to_see(index);
                    kernel({.cells = keys(index) + part,
                            .upcoming = index + kPageTokens < end ? keys(index + kPageTokens) + part : afterwards,
                            .head_size = size,
                            .queries = count - q,
                            .visible = visible + q,
                            .offset = index - begin,
                            .scores = scores + q * kSegment,
                            .vectors = vectors + q * stride,
                            .vector_stride = stride});
                }
            };
            for (int q = 0; q < count; ++q) visible[q] = std::min(job.index + q / group_ + 1 - begin, kSegment);
            visit_pages(shape_.keys->score, 0, queries, padded_size_, keys(begin) + key_bytes_);
            std::fill_n(results, count * partial_size_, 0.f);
            for (int q = first_to_see(begin); q < count; ++q) {
                *reinterpret_cast<Partial*>(results + q * partial_size_) =
                    step.kernels.softmax(scores + q * kSegment, visible[q]);
            }
            visit_pages(shape_.values->mix, key_bytes_, results + kHeader, partial_size_,
                        segment + 1 < task.end_segment ? keys(end) : next_task_keys);
        }
    }

    void merge(const Step& step, const Job& job, const float* partials) const {
        const int size = shape_.head_size, count = job.rows * group_;
        for (int q = 0; q < count; ++q) {
            float* out = out_.row(job.row + q / group_) + (job.head * group_ + q % group_) * size;
            const int segments = (job.index + q / group_) / kSegment + 1;
            step.kernels.merge(partials + q * partial_size_, count * partial_size_, segments, size, out);
        }
    }

    const Buffer &query_, &key_, &value_;
    Buffer& out_;
    AttentionShape shape_;
    size_t offset_, key_bytes_, head_bytes_, padded_size_, partial_size_;
    int heads_, group_, job_rows_;
    std::vector<Job> jobs_;
    std::vector<Task> tasks_;
};

}  // namespace

Operation attention(const Buffer& query, const Buffer& key, const Buffer& value, AttentionShape shape, Buffer& out,
                    size_t& page_bytes) {
    return Attention(query, key, value, shape, out, page_bytes);
}

}  // namespace forerun
