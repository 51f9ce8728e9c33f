// Layers that carry a state from row to row.
//
// A state cannot be cut back, so the last kLoggedRows rows of a span are only tried: their inputs go into a log beside
// the state, and the next span says how many of them to apply for good. Rejecting a draft then costs nothing.
//
// A task takes its channels or its head through every span in order, since two spans may be of one sequence.
#include <algorithm>
#include <cstring>
#include <utility>

#include "operations.h"

namespace forerun {
namespace {

constexpr int kMostTaps = 16, kTaskChannels = 512;

size_t claim(size_t& state_bytes, size_t floats) {
    return std::exchange(state_bytes, state_bytes + align_up(floats * sizeof(float)));
}

float* state_of(const Step& step, const Span& span, size_t offset) {
    return reinterpret_cast<float*>(step.state_pool.data() + span.slot * step.state_bytes + offset);
}

int firm_rows(const Span& span) { return std::max(span.rows - kLoggedRows, 0); }
bool starts_afresh(const Span& span) { return span.start == span.replay; }

class DeltaRule {
  public:
    DeltaRule(DeltaInputs in, Floats rates, int key_size, Buffer& out, size_t& state_bytes)
        : in_(in), rates_(std::move(rates)), out_(out), heads_(in.step.width), key_size_(key_size) {
        require(key_size > 0 && key_size <= 4096 && in.key.width % key_size == 0 && in.query.width == in.key.width &&
                    in.value.width % heads_ == 0 && in.value.width / heads_ <= 4096 && out.width == in.value.width &&
                    in.strength.width == heads_ && std::ssize(rates_) == heads_,
                "the delta rule's heads do not fit");
        value_size_ = in.value.width / heads_;
        matrix_size_ = key_size * round_up(value_size_, 16);
        entry_size_ = key_size + value_size_ + 2;
        head_size_ = matrix_size_ + align_up(kLoggedRows * entry_size_, 16);
        offset_ = claim(state_bytes, heads_ * head_size_);
    }

    void operator()(Step& step) const {
        step.reserve_thread_scratch(matrix_size_ * sizeof(float));
        step.pool.run(heads_, [&](int head, int thread) {
            for (int row = 0; const Span& span : step.spans) {
                advance(step, span, std::exchange(row, row + span.rows), head, step.scratch<float>(thread));
            }
        });
    }

  private:
    // A head's state is its matrix, and then its log, whose entries are a key, a value, a log decay and a strength.
    void advance(const Step& step, const Span& span, int first_row, int head, float* trial) const {
        float *matrix = state_of(step, span, offset_) + head * head_size_, *log = matrix + matrix_size_;
        if (starts_afresh(span)) std::fill_n(matrix, matrix_size_, 0.f);
        DeltaStep d{.key_size = key_size_,
                    .value_size = value_size_,
                    .state = matrix,
                    .next = matrix,
                    .upcoming = matrix + head_size_};
        const auto run = [&] {
            step.kernels.delta_rule(d);
            d.upcoming = nullptr;
        };
        for (const float* entry = log; entry < log + span.replay * entry_size_; entry += entry_size_) {
            d.query = d.key = entry;
            d.value = entry + key_size_;
            d.log_decay = entry[entry_size_ - 2];
            d.strength = entry[entry_size_ - 1];
            run();
        }
        const int key = head % (in_.key.width / key_size_) * key_size_;
        for (int i = 0, row = first_row; i < span.rows; ++i, ++row) {
            d.query = in_.query.row(row) + key;
            d.key = in_.key.row(row) + key;
            d.value = in_.value.row(row) + head * value_size_;
            d.log_decay = rates_[head] * in_.step.row(row)[head];
            d.strength = in_.strength.row(row)[head];
            d.out = out_.row(row) + head * value_size_;
            if (i >= firm_rows(span)) {
                log = std::copy_n(d.value, value_size_, std::copy_n(d.key, key_size_, log));
                *log++ = d.log_decay;
                *log++ = d.strength;
                d.next = i + 1 < span.rows ? trial : nullptr;
            }
            run();
            d.state = d.next;
        }
    }

    DeltaInputs in_;
    Floats rates_;
    Buffer& out_;
    int heads_, key_size_, value_size_;
    size_t matrix_size_, entry_size_, head_size_, offset_;
};

}  // namespace

// The state is the rows of `x` that the log's first row looks back on, and then the logged ones.
Operation convolution(const Buffer& x, Floats weights, Buffer& out, size_t& state_bytes) {
    const size_t width = x.width;
    require(
        out.width == x.width && !weights.empty() && weights.size() % width == 0 && weights.size() / width <= kMostTaps,
        "a convolution does not fit");
    const int past = static_cast<int>(weights.size() / width) - 1;
    const size_t offset = claim(state_bytes, (past + kLoggedRows) * width);
    return [&x, weights = std::move(weights), &out, width, past, offset](Step& step) {
        step.pool.run(divide_up(x.width, kTaskChannels), [&](int task, int) {
            const int channel = task * kTaskChannels, size = std::min(kTaskChannels, x.width - channel);
            for (int row = 0; const Span& span : step.spans) {
                float* history = state_of(step, span, offset) + channel;
                for (int i = 0; starts_afresh(span) && i < past; ++i) std::fill_n(history + i * width, size, 0.f);
                const auto input = [&](int i) {
                    return i < 0 ? history + (past + span.replay + i) * width : x.row(row + i) + channel;
                };
                for (int i = 0; i < span.rows; ++i) {
                    const float* inputs[kMostTaps];
                    for (int tap = 0; tap <= past; ++tap) inputs[tap] = input(i - past + tap);
                    step.kernels.convolve(inputs, weights.data() + channel, width, past + 1, size,
                                          out.row(row + i) + channel);
                }
                for (int i = firm_rows(span) - past, kept = 0; i < span.rows; ++i, ++kept) {
                    std::memmove(history + kept * width, input(i), size * sizeof(float));
                }
                row += span.rows;
            }
        });
    };
}

Operation delta_rule(DeltaInputs inputs, Floats rates, int key_size, Buffer& out, size_t& state_bytes) {
    return DeltaRule(inputs, std::move(rates), key_size, out, state_bytes);
}

}  // namespace forerun
