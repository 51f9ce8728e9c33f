// The loops of recurrent layers. A lane is a channel, or a column of the state, so nothing is summed across lanes.
#pragma once

inline void convolve(Function function, const float* const* inputs, const float* weights, size_t stride, int taps,
                     const float* bias, int size, float* out) {
    for (int i = 0; i < size; i += kLanes) {
        F32 sum = bias ? load_some(bias + i, size - i) : F32{};
        for (int tap = 0; tap < taps; ++tap) {
            sum = fma(load_some(inputs[tap] + i, size - i), load_some(weights + tap * stride + i, size - i), sum);
        }
        store_some(out + i, evaluate(function, sum), size - i);
    }
}

// V vectors of the state's columns, from `first`. The second pass finds them in the first-level cache.
template <int V>
INLINE void delta_columns(const DeltaStep& d, int first, float decay, float overlap) {
    const size_t stride = round_up(d.value_size, 16);
    Prefetcher<Level::kSecond> ahead{reinterpret_cast<uintptr_t>(d.upcoming) + sizeof(float) * first * d.key_size};
    F32 recalled[V]{}, answers[V]{}, changes[V];
    for (int k = 0; k < d.key_size; ++k) {
        if (d.upcoming) ahead.advance(divide_up(V * kLanes, 16));
        UNROLL for (int v = 0; v < V; ++v) {
            const F32 cells = load(d.state + k * stride + first + v * kLanes);
            recalled[v] = fma(cells, splat(d.key[k]), recalled[v]);
            answers[v] = fma(cells, splat(d.query[k]), answers[v]);
        }
    }
    UNROLL for (int v = 0; v < V; ++v) {
        const int column = first + v * kLanes, count = d.value_size - column;
        const F32 value = load_some(d.value + column, count);
        changes[v] = (d.corrects ? fma(recalled[v], splat(-decay), value) : value) * d.strength;
        // What the query would read from the new state, which a row that is only tried need not write.
        if (d.out) store_some(d.out + column, fma(changes[v], splat(overlap), answers[v] * decay), count);
    }
    if (!d.next) return;
    for (int k = 0; k < d.key_size; ++k) {
        const F32 key = splat(d.key[k]);
        UNROLL for (int v = 0; v < V; ++v) {
            const size_t at = k * stride + first + v * kLanes;
            store(d.next + at, fma(changes[v], key, load(d.state + at) * decay));
        }
    }
}

inline void delta_rule(const DeltaStep& shared) {
    constexpr int V = 4;
    const DeltaStep d = shared;  // a copy that the stores cannot alias
    const float decay = exp(splat(d.log_decay))[0];
    const float overlap = dot(d.key, d.query, d.key_size);
    int first = 0;
    for (; first + V * kLanes <= d.value_size; first += V * kLanes) delta_columns<V>(d, first, decay, overlap);
    for (; first < d.value_size; first += kLanes) delta_columns<1>(d, first, decay, overlap);
}
