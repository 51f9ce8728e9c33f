// Operations in which each row stands alone.
#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

#include "operations.h"

namespace forerun {
namespace {

// Our own, because the system's differ in their last bits from one platform to the next.
std::pair<double, double> cosine_and_sine(double angle) {
    constexpr double kPi = 3.14159265358979323846;
    const double turns = angle * (0.5 / kPi), eighth = (turns - std::floor(turns) - 0.5) * (kPi / 4);
    const double square = eighth * eighth;
    double cosine = 1, sine = 1;
#pragma GCC unroll 5
    for (int n = 10; n > 0; n -= 2) {  // Taylor's series, for an eighth of (angle - pi)
        cosine = 1 - cosine * square * (1. / (n * (n - 1)));
        sine = 1 - sine * square * (1. / (n * (n + 1)));
    }
    sine *= eighth;
    for (int i = 0; i < 3; ++i) std::tie(cosine, sine) = std::pair(cosine * cosine - sine * sine, 2 * cosine * sine);
    return {-cosine, -sine};
}

Operation elementwise(decltype(&KernelSet::add) kernel, const Buffer& left, const Buffer& right, Buffer& out) {
    require(left.width == out.width && right.width == out.width, "operands differ in width");
    return [kernel, &left, &right, &out](Step& step) {
        step.each_row(step.rows, out.width, [&](int row, int) {
            (step.kernels.*kernel)(left.row(row), right.row(row), out.width, out.row(row));
        });
    };
}

}  // namespace

Operation add(const Buffer& left, const Buffer& right, Buffer& out) {
    return elementwise(&KernelSet::add, left, right, out);
}

Operation swiglu(const Buffer& gate, const Buffer& up, Buffer& out) {
    return elementwise(&KernelSet::swiglu, gate, up, out);
}

Operation embed(const Matrix& table, Buffer& out) {
    require(table.inputs() == out.width, "the embedding table has another width");
    return [&table, &out](Step& step) {
        const std::vector<int>& tokens = step.batch->tokens;
        std::span<const float> given = step.batch->embeddings;
        for (int row = 0; row < step.rows; ++row) {
            require(tokens[row] < table.outputs(), "a token is outside the vocabulary");
            if (tokens[row] >= 0) continue;
            require(given.size() >= static_cast<size_t>(out.width), "too few embedding rows");
            std::copy_n(given.begin(), out.width, out.row(row));
            given = given.subspan(out.width);
        }
        step.reserve_thread_scratch(table.scratch_bytes(1));
        step.each_row(step.rows, out.width, [&](int row, int thread) {
            if (tokens[row] < 0) return;
            const uint8_t* panel = table.panels(tokens[row] / kPanel, 1, step.scratch(thread));
            table.kernels().read_column(panel, tokens[row] % kPanel, table.blocks(), out.row(row));
        });
    };
}

Operation rms_norm(const Buffer& x, Norm norm, Buffer& out) {
    require(x.width == out.width && !norm.weight.empty() && x.width % norm.weight.size() == 0, "a norm does not fit");
    return [&x, norm = std::move(norm), &out](Step& step) {
        const int size = static_cast<int>(norm.weight.size());
        step.each_row(step.rows, x.width, [&](int row, int) {
            for (int first = 0; first < x.width; first += size) {
                step.kernels.rms_norm(x.row(row) + first, norm.weight.data(), size, norm.epsilon, out.row(row) + first);
            }
        });
    };
}

void Rotation::turns(int position, float* out) const {
    const int pairs = static_cast<int>(frequencies.size());
    float *cosines = out, *sines = out + 2 * pairs;
    for (int pair = 0; pair < pairs; ++pair) {
        const auto [cosine, sine] = cosine_and_sine(position * static_cast<double>(frequencies[pair]));
        const int first = interleaved ? 2 * pair : pair, second = interleaved ? first + 1 : first + pairs;
        cosines[first] = cosines[second] = static_cast<float>(cosine * scale);
        sines[second] = static_cast<float>(sine * scale);
        sines[first] = -sines[second];
    }
}

Operation rope_turns(Rotation rotation, Buffer& out) {
    require(static_cast<size_t>(out.width) == 4 * rotation.frequencies.size(), "rope's turns do not fit");
    return [rotation = std::move(rotation), &out](Step& step) {
        int row = 0;
        for (const Span& span : step.batch->spans) {
            for (int i = 0; i < span.rows; ++i) rotation.turns(span.start + i - span.lag, out.row(row++));
        }
    };
}

Operation rope(const Buffer& x, const Buffer& turns, int head_size, bool interleaved, Buffer& out) {
    require(x.width == out.width && head_size > 0 && x.width % head_size == 0, "rope's heads do not fit");
    require(turns.width % 4 == 0 && turns.width / 2 <= head_size, "rope turns more than a head");
    return [&x, &turns, head_size, interleaved, &out](Step& step) {
        step.each_row(step.rows, x.width, [&](int row, int) {
            step.kernels.rope(x.row(row), x.width / head_size, head_size, turns.row(row), turns.width / 2, interleaved,
                              out.row(row));
        });
    };
}

Operation select_outputs(std::vector<Buffer*> buffers) {
    return [buffers = std::move(buffers)](Step& step) {
        step.rows = 0;
        for (const int row : step.batch->outputs) {  // ascending, so no row is overwritten before it has moved
            for (Buffer* buffer : buffers) {
                if (row != step.rows) std::copy_n(buffer->row(row), buffer->width, buffer->row(step.rows));
            }
            ++step.rows;
        }
    };
}

}  // namespace forerun
