// Kernels that work along one row.
#pragma once

INLINE F32 gated(F32 gate, F32 up) { return gate / (1.f + exp(-gate)) * up; }

inline void finish(const Epilogue& shared) {
    const Epilogue e = shared;  // a copy that the stores cannot alias
    for (int row = 0; row < e.rows; ++row) {
        for (int column = 0; column < e.columns; column += kLanes) {
            const int panel = column / kPanel, within = row * kPanel + column % kPanel, count = e.columns - column;
            F32 y = load(e.sums + panel * e.sums_stride + within);
            if (e.gates) y = gated(load(e.gates + panel * e.gates_stride + within), y);
            if (e.bias) y += load_some(e.bias + column, count);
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

inline void swiglu(const float* gate, const float* up, int size, float* out) {
    combine(gate, up, size, out, [](F32 a, F32 b) LAMBDA { return gated(a, b); });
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
