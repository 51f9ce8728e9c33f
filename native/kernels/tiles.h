// The register tiles of matrix products: V vectors of output columns by R rows.
//
// The arithmetic of one output is fixed by the weight type alone. Each group's dot product is an exact integer, so
// instruction sets may sum it as they like. It is then scaled and added in float, in the order of the groups.
// Types with integer factors have tiles of their own, in factor_tiles.h.
#pragma once

// One row's activations for one block of weights.
template <class F>
struct Activations {
    static constexpr Shape kShape = F::kShape;
    static constexpr int kGroups = kShape.block / kShape.group;
    // With one group to a block, a dot product that starts at kMagicBits reads as the float kMagic + dot. One FMA
    // then converts and scales it, where a conversion and a multiplication would take two instructions.
    static constexpr bool kMagicStart = kGroups == 1 && !kShape.has_minimum;

    int8_t quants[kShape.block];
    union {
        int32_t start;  // what the dot product starts from: it takes the weights' offset out
        float sum;      // of the quants, which the weights' minimum multiplies
    } groups[kGroups];
    float scale;
    float unmagic;  // -kMagic * scale
};

template <class F>
    requires(F::kShape.block == 1)
struct Activations<F> {
    float value;
};

template <class F>
void prepare(const float* row, int blocks, uint8_t* out, size_t stride) {
    using Block = Activations<F>;
    constexpr Shape kShape = F::kShape;
    for (int b = 0; b < blocks; ++b, row += kShape.block, out += stride) {
        Block& block = *reinterpret_cast<Block*>(out);
        if constexpr (kShape.block == 1) {
            block.value = *row;
        } else if constexpr (kShape.has_factors) {
            block.set(row);
        } else {
            I32 quants[kShape.block / kLanes];
            const float scale = quantize<kShape.block>(row, quants);
            block.scale = scale;
            block.unmagic = -kMagic * scale;
            for (int g = 0; g < Block::kGroups; ++g) {
                I32 sums{};
                UNROLL for (int i = g * kShape.group; i < (g + 1) * kShape.group; i += kLanes) {
                    store_bytes(block.quants + i, quants[i / kLanes]);
                    sums += quants[i / kLanes];
                }
                if constexpr (kShape.has_minimum) {
                    block.groups[g].sum = static_cast<float>(sum_lanes(sums)) * (Block::kGroups == 1 ? scale : 1);
                } else {
                    block.groups[g].start = (Block::kMagicStart ? kMagicBits : 0) - kShape.offset * sum_lanes(sums);
                }
            }
        }
    }
}

// A type decoded ahead of time, for a product with so many rows that decoding in the tile would repeat too often.
template <class F>
struct Decoded {
    static constexpr int kGroupBytes = F::kShape.group + (F::kShape.has_minimum ? 8 : 4);
    static constexpr int kBytes = F::kShape.block / F::kShape.group * kGroupBytes;

    INLINE static U32 quants(Columns c, int group, int index) { return c.word(group * kGroupBytes + index); }
    INLINE static F32 scale(Columns c, int group) { return F32(quants(c, group, F::kShape.group)); }
    INLINE static F32 minimum(Columns c, int group) { return F32(quants(c, group, F::kShape.group + 4)); }

    static void decode(const uint8_t* packed, int blocks, uint8_t* out) {
        constexpr Shape kShape = F::kShape;
        for (int b = 0; b < blocks; ++b, packed += kShape.bytes * kPanel, out += kBytes * kPanel) {
            for (int first = 0; first < kPanel; first += kLanes) {
                const Columns columns{packed, first};
                UNROLL for (int g = 0; g < kShape.block / kShape.group; ++g) {
                    uint8_t* to = out + g * kGroupBytes * kPanel + 4 * first;
                    UNROLL for (int i = 0; i < kShape.group; i += 4) {
                        store(to + i * kPanel, F::quants(columns, g * kShape.group + i));
                    }
                    store(to + kShape.group * kPanel, F::scale(columns, g));
                    if constexpr (kShape.has_minimum) store(to + (kShape.group + 4) * kPanel, F::minimum(columns, g));
                }
            }
        }
    }
};

// A type decoded in the tile's registers.
template <class F>
struct Packed : F {
    static constexpr int kBytes = F::kShape.bytes;
    INLINE static U32 quants(Columns c, int group, int index) { return F::quants(c, group * F::kShape.group + index); }
};

struct Tile {
    const uint8_t* weights;  // the first block of the first panel
    size_t panel_bytes;
    int first_column;  // within that panel; 0 if the tile is a panel wide or more
    int blocks;
    const uint8_t* activations;  // [blocks][R]
    float* sums;                 // [panels][rows][kPanel], from the tile's first row; added to
    size_t sums_stride;

    INLINE Columns columns(size_t offset, int v) const {
        return {weights + v * kLanes / kPanel * panel_bytes + offset, first_column + v * kLanes % kPanel};
    }
    INLINE float* sum(int r, int v) const {
        return sums + v * kLanes / kPanel * sums_stride + r * kPanel + first_column + v * kLanes % kPanel;
    }
};

// Calls done(r, v, dots) with the dot products of one group. `weights(v, i)` gives four quants of each column.
template <class F, int V, int R>
INLINE void group_dots(const Activations<F>* x, int g, auto weights, auto done) {
    constexpr Shape kShape = F::kShape;
    constexpr int kSteps = kShape.group / 4;
    const auto start = [&](int r) LAMBDA { return kShape.has_minimum ? I32{} : splat<I32>(x[r].groups[g].start); };
    const auto four = [&](int r, int step) LAMBDA { return x[r].quants + g * kShape.group + 4 * step; };
    // Multiplications have a long latency, so all the tile's sums advance together.
    I32 dots[R][V];
#if FORERUN_DOT
    UNROLL for (int r = 0; r < R; ++r) { UNROLL for (int v = 0; v < V; ++v) dots[r][v] = start(r); }
    UNROLL for (int step = 0; step < kSteps; ++step) {
        U32 w[V];
        UNROLL for (int v = 0; v < V; ++v) w[v] = weights(v, 4 * step);
        UNROLL for (int r = 0; r < R; ++r) {
            UNROLL for (int v = 0; v < V; ++v) dots[r][v] = add_dots<(V > 1)>(dots[r][v], w[v], four(r, step));
        }
    }
#else
    // 16-bit sums are widened after a run of steps, before they can overflow. A short run is finished row by row, so
    // that its sums need no registers of their own.
    constexpr int kSafeSteps = 32767 / (2 * 127 * kShape.largest);
    constexpr int kRun = kSafeSteps >= kSteps ? kSteps : kSafeSteps >= 4 ? 4 : kSafeSteps >= 2 ? 2 : 1;
    constexpr int kHeld = kRun == 2 ? 2 : 1;
    I16 pairs[R][V];
    UNROLL for (int first = 0; first < kSteps; first += kHeld) {
        U32 w[kHeld][V];
        UNROLL for (int i = 0; i < kHeld * V; ++i) w[i / V][i % V] = weights(i % V, 4 * (first + i / V));
        UNROLL for (int i = 0; i < R * kHeld; ++i) {
            const int r = i / kHeld, step = first + i % kHeld;
            const U32 activations = splat<U32>(load<uint32_t>(four(r, step)));
            UNROLL for (int v = 0; v < V; ++v) {
                const I16 products = multiply_pairs<is_signed(kShape)>(w[step - first][v], activations);
                pairs[r][v] = step % kRun == 0 ? products : pairs[r][v] + products;
                if (step % kRun == kRun - 1) dots[r][v] = add_pairs(step < kRun ? start(r) : dots[r][v], pairs[r][v]);
            }
        }
    }
#endif
    UNROLL for (int r = 0; r < R; ++r) { UNROLL for (int v = 0; v < V; ++v) done(r, v, dots[r][v]); }
}

template <int V, int R>
INLINE void each_sum(auto visit) {
    UNROLL for (int r = 0; r < R; ++r) { UNROLL for (int v = 0; v < V; ++v) visit(r, v); }
}

// Calls `breathe()` once for each group, which is when its caller prefetches.
template <class F, class Source, int V, int R>
INLINE void quantized_tile(const Tile tile, auto breathe) {
    using Block = Activations<F>;
    constexpr bool kOneGroup = Block::kGroups == 1;
    constexpr bool kPacked = __is_same(Source, Packed<F>);
    // Such a tile needs all of AVX2's registers. With a whole block unrolled, the compiler would give them to the words
    // that groups share and spill the sums. So the scales go to memory first, and the groups are a loop.
    constexpr bool kCrowded = kPacked && !kOneGroup && !kHasDot && V > 1 && R > 2;
    const Block* x = reinterpret_cast<const Block*>(tile.activations);
    F32 sums[R][V];  // with one group to a block, the running totals; otherwise those of the current block
    if constexpr (kOneGroup) each_sum<V, R>([&](int r, int v) LAMBDA { sums[r][v] = load(tile.sum(r, v)); });

    for (size_t b = 0; b < static_cast<size_t>(tile.blocks); ++b, x += R) {
        const auto columns = [&](int v) LAMBDA { return tile.columns(b * Source::kBytes * kPanel, v); };
        [[maybe_unused]] F32 scales[Block::kGroups][V], minimums[Block::kGroups][V];
        if constexpr (kCrowded) {
            UNROLL for (int v = 0; v < V; ++v) {
                UNROLL for (int g = 0; g < Block::kGroups; ++g) {
                    scales[g][v] = Source::scale(columns(v), g);
                    if constexpr (F::kShape.has_minimum) minimums[g][v] = Source::minimum(columns(v), g);
                }
            }
        }
        const auto add_group = [&](int g) LAMBDA {
            breathe();
            const auto weights = [&](int v, int index) LAMBDA { return Source::quants(columns(v), g, index); };
            group_dots<F, V, R>(x, g, weights, [&](int r, int v, I32 dots) LAMBDA {
                const F32 dot = Block::kMagicStart ? fma(F32(dots), splat(x[r].scale), splat(x[r].unmagic))
                                : kOneGroup        ? to_float(dots) * x[r].scale
                                                   : to_float(dots);
                sums[r][v] = fma(dot, kCrowded ? scales[g][v] : Source::scale(columns(v), g), sums[r][v]);
                if constexpr (F::kShape.has_minimum) {
                    const F32 minimum = kCrowded ? minimums[g][v] : Source::minimum(columns(v), g);
                    sums[r][v] = fma(splat(x[r].groups[g].sum), minimum, sums[r][v]);
                }
            });
        };
        if constexpr (kOneGroup) {
            add_group(0);
            continue;
        }
        each_sum<V, R>([&](int r, int v) LAMBDA { sums[r][v] = F32{}; });
        if constexpr (kCrowded) {
            _Pragma("GCC unroll 1") for (int pair = 0; pair < Block::kGroups / 2; ++pair) {
                add_group(2 * pair);
                add_group(2 * pair + 1);
            }
        } else if constexpr (kPacked) {  // each group has shifts of its own
            UNROLL for (int g = 0; g < Block::kGroups; ++g) add_group(g);
        } else {
            _Pragma("GCC unroll 1") for (int g = 0; g < Block::kGroups; ++g) add_group(g);
        }
        each_sum<V, R>([&](int r, int v)
                           LAMBDA { store(tile.sum(r, v), fma(sums[r][v], splat(x[r].scale), load(tile.sum(r, v)))); });
    }
    if constexpr (kOneGroup) each_sum<V, R>([&](int r, int v) LAMBDA { store(tile.sum(r, v), sums[r][v]); });
}

// sum(r, v) += input(k, r) * weights(k, v), for k in order. Float weights and attention both come down to this.
template <int V, int R>
INLINE void float_tile(int begin, int end, auto weights, auto input, auto sum, auto breathe) {
    F32 sums[R][V];
    each_sum<V, R>([&](int r, int v) LAMBDA { sums[r][v] = load(sum(r, v)); });
    for (int k = begin; k < end; ++k) {
        breathe();
        F32 w[V];
        UNROLL for (int v = 0; v < V; ++v) w[v] = weights(k, v);
        each_sum<V, R>([&](int r, int v) LAMBDA { sums[r][v] = fma(splat(input(k, r)), w[v], sums[r][v]); });
    }
    each_sum<V, R>([&](int r, int v) LAMBDA { store(sum(r, v), sums[r][v]); });
}
