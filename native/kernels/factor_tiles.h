// The tiles of the types whose groups have integer factors. A whole block's dot product is an exact integer, which is
// scaled and added in float in the order of the blocks.
#pragma once

// A group is summed in runs of steps of four weights. Without a dot-product instruction the sums have 16 bits, and
// start from what takes the weights' offset out. They may wrap around on the way, so it is the weights themselves,
// not the quants of twice their size, that limit the length of a run.
template <class F>
struct Runs {
    static constexpr Shape kShape = F::kShape;
    static constexpr int kMagnitude =
        kShape.largest > 2 * kShape.offset ? kShape.largest - kShape.offset : kShape.offset;
    static constexpr int kSteps = kShape.group / 4;
    static constexpr int kCount = kHasDot ? 1 : divide_up(kSteps, 32767 / (2 * 127 * kMagnitude));
    static constexpr int kLength = divide_up(kSteps, kCount);
};

template <class F>
    requires(F::kShape.has_factors)
struct Activations<F> {
    static constexpr int kGroups = F::kShape.block / F::kShape.group;

    int8_t quants[F::kShape.block];
    uint32_t starts[kGroups][Runs<F>::kCount];  // one sum, or a pair
    float scale;

    INLINE void set(const float* row) {
        constexpr Shape kShape = F::kShape;
        I32 wide[kShape.block / kLanes];
        scale = quantize<kShape.block>(row, wide);
        for (int i = 0; i < kShape.block; i += kLanes) store_bytes(quants + i, wide[i / kLanes]);
        using Four = int32_t __attribute__((vector_size(16)));
        for (int g = 0; g < kGroups; ++g) {
            const int32_t* group = reinterpret_cast<const int32_t*>(wide) + g * kShape.group;
            Four sums[Runs<F>::kCount]{};
            UNROLL for (int step = 0; step < Runs<F>::kSteps; ++step) {
                sums[step / Runs<F>::kLength] += load<Four>(group + 4 * step);
            }
            UNROLL for (int run = 0; run < Runs<F>::kCount; ++run) {
                const uint32_t low = -kShape.offset * (sums[run][0] + sums[run][1]);
                const uint32_t high = -kShape.offset * (sums[run][2] + sums[run][3]);
                starts[g][run] = kHasDot ? low + high : (low & 0xffff) | high << 16;
            }
        }
    }
};

template <class F>
    requires(F::kShape.has_factors)
struct Decoded<F> {
    static constexpr int kGroup = F::kShape.group, kGroups = F::kShape.block / kGroup;
    static constexpr int kBytes = kGroups * (kGroup + 4) + 4;

    INLINE static U32 quants(Columns c, int group, int index) { return c.word(group * (kGroup + 4) + index); }
    INLINE static U32 factor(Columns c, int group) { return quants(c, group, kGroup); }
    INLINE static F32 unit(Columns c) { return F32(c.word(kBytes - 4)); }

    // Since the stores cannot change the weights, quants can share the work on their common words.
    [[gnu::noinline]] static void decode(const uint8_t* __restrict packed, int blocks, uint8_t* __restrict out) {
        for (int b = 0; b < blocks; ++b, packed += F::kShape.bytes * kPanel, out += kBytes * kPanel) {
            _Pragma("GCC unroll 1") for (int first = 0; first < kPanel; first += kLanes) {
                const Columns c{packed, first};
                UNROLL for (int g = 0; g < kGroups; ++g) {
                    uint8_t* to = out + c.place(g * (kGroup + 4), 4);
                    UNROLL for (int i = 0; i < kGroup; i += 4) store(to + i * kPanel, F::quants(c, g * kGroup + i));
                    store(to + kGroup * kPanel, F::factor(c, g));
                }
                store(out + c.place(kBytes - 4, 4), F::unit(c));
            }
        }
    }
};

template <class F, class Source, int V, int R>
INLINE void factor_tile(const Tile tile, auto breathe) {
    using Block = Activations<F>;
    constexpr int kSteps = Runs<F>::kSteps, kRun = Runs<F>::kLength;
    const Block* x = reinterpret_cast<const Block*>(tile.activations);
    for (size_t b = 0; b < static_cast<size_t>(tile.blocks); ++b, x += R) {
        const auto columns = [&](int v) LAMBDA { return tile.columns(b * Source::kBytes * kPanel, v); };
        I32 totals[R][V]{};
        const auto add_group = [&](int g) LAMBDA {
            breathe();
            U32 sums[R][V];
            UNROLL for (int step = 0; step < kSteps; ++step) {
                const bool first = step % kRun == 0, last = step % kRun == kRun - 1 || step == kSteps - 1;
                U32 w[V];
                UNROLL for (int v = 0; v < V; ++v) w[v] = Source::quants(columns(v), g, 4 * step);
                each_sum<V, R>([&](int r, int v) LAMBDA {
                    const int8_t* four = x[r].quants + g * F::kShape.group + 4 * step;
                    const U32 before = first ? splat<U32>(x[r].starts[g][step / kRun]) : sums[r][v];
#if FORERUN_DOT
                    sums[r][v] = U32(add_dots<(V > 1)>(I32(before), w[v], four));
                    if (last) totals[r][v] += I32(sums[r][v]) * I32(Source::factor(columns(v), g));
#else
                    sums[r][v] = U32(U16(before) + U16(multiply_pairs<false>(w[v], splat<U32>(load<uint32_t>(four)))));
                    if (last) totals[r][v] += weigh_pairs(I16(sums[r][v]), I16(Source::factor(columns(v), g)));
#endif
                });
            }
        };
        if constexpr (__is_same(Source, Packed<F>)) {  // each group has shifts of its own
            UNROLL for (int g = 0; g < Block::kGroups; ++g) add_group(g);
        } else {
            _Pragma("GCC unroll 1") for (int g = 0; g < Block::kGroups; ++g) add_group(g);
        }
        each_sum<V, R>([&](int r, int v) LAMBDA {
            const F32 dot = to_float(totals[r][v]) * x[r].scale;
            store(tile.sum(r, v), fma(dot, Source::unit(columns(v)), load(tile.sum(r, v))));
        });
    }
}
