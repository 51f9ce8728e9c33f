// Kernels that work along one row.
#pragma once

inline void finish(const Epilogue& shared) {
    const Epilogue e = shared;  // a copy that the stores cannot alias
    for (int row = 0; row < e.rows; ++row) {
        for (int column = 0; column < e.columns; column += kLanes) {
            const int panel = column / kPanel, within = row * kPanel + column % kPanel, count = e.columns - column;
            F32 y = load(e.sums + panel * e.sums_stride + within);
            if (e.bias) y += load_some(e.bias + column, count);
            if (e.gates) {
                F32 gate = load(e.gates + panel * e.gates_stride + within);
                if (e.gate_bias) gate += load_some(e.gate_bias + column, count);
                y = gated(e.function, gate, y);
            } else if (e.function.curve != Curve::kIdentity) {
                y = evaluate(e.function, y);
            }
            if (e.residual) y += load_some(e.residual + row * e.residual_stride + column, count);
            store_some(e.out + row * e.out_stride + column, y, count);
        }
    }
}

INLINE void combine(const float* left, const float* right, int size, float* out, auto operation) {
    for (int i = 0; i < size; i += kLanes) {
        store_some(out + i, operation(load_some(left + i, size - i), load_some(right + i, size - i)), size - i);
    }
}

inline void add(const float* left, const float* right, int size, float* out) {
    combine(left, right, size, out, [](F32 a, F32 b) LAMBDA { return a + b; });
}

inline void apply(Function function, const float* x, int size, float* out) {
    combine(x, x, size, out, [&](F32 a, F32) LAMBDA { return evaluate(function, a); });
}

inline void gate(Function function, const float* gates, const float* up, int size, float* out) {
    combine(gates, up, size, out, [&](F32 a, F32 b) LAMBDA { return gated(function, a, b); });
}

inline void blend(const float* x, const float* weights, int count, int size, float* out) {
    for (int i = 0; i < size; i += kLanes) {
        F32 sum{};
        for (int run = 0; run < count; ++run)
            sum = fma(load_some(x + run * size + i, size - i), splat(weights[run]), sum);
        store_some(out + i, sum, size - i);
    }
}

inline void centre(const float* x, int size, float* out) {
    const float total =
        sum_in_16_lanes(size, [&](int i, F32 sum) LAMBDA { return sum + load_some(x + smaller(i, size), size - i); });
    const float mean = total / static_cast<float>(size);
    combine(x, x, size, out, [&](F32 values, F32) LAMBDA { return values - mean; });
}

inline float dot(const float* left, const float* right, int size) {
    return sum_in_16_lanes(size, [&](int i, F32 sum) LAMBDA {
        const int at = smaller(i, size);
        return fma(load_some(left + at, size - i), load_some(right + at, size - i), sum);
    });
}

inline void rms_norm(const float* x, const float* weight, int size, float epsilon, float* out) {
    const float squares = sum_in_16_lanes(size, [&](int i, F32 sum) LAMBDA {
        const F32 values = load_some(x + smaller(i, size), size - i);
        return fma(values, values, sum);
    });
    const float scale = 1 / __builtin_sqrtf(squares / static_cast<float>(size) + epsilon);
    combine(x, weight, size, out, [&](F32 values, F32 weights) LAMBDA { return values * scale * weights; });
}

inline void rope(const float* x, int heads, int head_size, const float* turns, int size, bool interleaved, float* out) {
    using U64 = uint64_t __attribute__((vector_size(sizeof(F32))));
    for (int head = 0; head < heads; ++head, x += head_size, out += head_size) {
        const auto turn = [&](int i, int count, F32 partners) LAMBDA {
            const F32 across = partners * load_some(turns + size + i, count);
            store_some(out + i, fma(load_some(x + i, count), load_some(turns + i, count), across), count);
        };
        if (interleaved) {
            for (int i = 0; i < size; i += kLanes) {
                const U64 pairs = U64(load_some(x + i, size - i));
                turn(i, size - i, F32(pairs << 32 | pairs >> 32));
            }
        } else {
            for (int half = size / 2, i = 0; i < half; i += kLanes) {
                turn(i, half - i, load_some(x + half + i, half - i));
                turn(half + i, half - i, load_some(x + i, half - i));
            }
        }
        for (int i = size; i < head_size; ++i) out[i] = x[i];
    }
}
