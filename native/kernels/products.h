// The loops around the tiles: which weights and rows meet when, and what is prefetched meanwhile.
#pragma once

// Bytes. It covers memory's latency at one core's bandwidth, plus a whole block of a K type, which is read out of
// order.
inline constexpr size_t kStreamAhead = 12288;

template <class F>
struct Loops {
    static constexpr Shape kShape = F::kShape;
    static constexpr bool kFloat = kShape.block == 1;
    static constexpr size_t kBlockBytes = kShape.bytes * kPanel;
    static constexpr int kBreaths =
        kFloat ? 1 : kShape.block / kShape.group;  // a tile's chances to prefetch, per block
    static constexpr TileShape kStreamed = kFloat ? TileShape{kPanel / kLanes, kFloatTile.rows} : kStreamedTile;
    static constexpr TileShape kBlocked = kFloat ? kFloatTile : kBlockedTile;
    // Blocks of a panel that several tiles share while they are in the first-level cache.
    static constexpr int kStreamedChunk = (kFloat ? 64 : 256) / kShape.block;
    static constexpr int kBlockedChunk = (kFloat ? 128 : 512) / kShape.block;
    // The most rows of a streamed tile that decodes in its registers. These types' decoding needs too many of them.
    static constexpr int kPackedRows = kShape.has_factors ? 2 : kStreamed.rows;

    template <class Source, int V, int R, int Lines, Level kLevel>
    [[gnu::noinline]] static uintptr_t run_tile(const Tile& shared, Prefetcher<kLevel> ahead) {
        const Tile tile = shared;  // a copy that the stores cannot alias
        const auto breathe = [&]() LAMBDA {
            ahead.advance(Lines);
            // Otherwise GCC moves all of a block's prefetches to its start. They are then more than a core can have
            // in flight, which costs Q4_K a third of its decoding speed on Zen 2.
            if constexpr (!kFloat) asm volatile("" : :);
        };
        if constexpr (kFloat) {
            const float* x = reinterpret_cast<const float*>(tile.activations);
            float_tile<V, R>(
                0, tile.blocks, [&](int k, int v) LAMBDA { return F::value(tile.columns(k * kBlockBytes, v)); },
                [&](int k, int r) LAMBDA { return x[k * R + r]; }, [&](int r, int v) LAMBDA { return tile.sum(r, v); },
                breathe);
        } else if constexpr (kShape.has_factors) {
            factor_tile<F, Source, V, R>(tile, breathe);
        } else {
            quantized_tile<F, Source, V, R>(tile, breathe);
        }
        return ahead.address;
    }

    static const uint8_t* activations(const Product& p, int tile, int block) {
        return p.activations + (static_cast<size_t>(tile) * p.blocks + block) * p.tile_rows * sizeof(Activations<F>);
    }

    // Few rows: read the weights once, in order, decode them in registers, and keep memory busy all the while.
    template <int R>
    static void streamed(const Product& p) {
        constexpr int kColumns = kStreamed.vectors * kLanes, kLines = divide_up(kBlockBytes, 64 * kBreaths);
        const size_t panel_bytes = kBlockBytes * p.blocks, sums_stride = p.tiles * R * kPanel;
        constexpr bool kPacked = R <= kPackedRows;
        const int passes = p.tiles * (kPanel / kColumns), chunk = passes == 1 && kPacked ? p.blocks : kStreamedChunk;
        alignas(64) uint8_t decoded[kPacked ? 1 : kStreamedChunk * Decoded<F>::kBytes * kPanel];
        for (int panel = 0; panel < p.panel_count; ++panel) {
            for (int block = 0; block < p.blocks; block += chunk) {
                const uint8_t* weights = p.panels + panel * panel_bytes + block * kBlockBytes;
                const int blocks = smaller(chunk, p.blocks - block);
                if constexpr (!kPacked) Decoded<F>::decode(weights, blocks, decoded);
                // Each pass over a chunk prefetches its share of a later one.
                Prefetcher<Level::kFirst> ahead{reinterpret_cast<uintptr_t>(weights) + kStreamAhead,
                                                kBlockBytes / (kBreaths * kLines * passes) + (passes > 1)};
                for (int t = 0; t < p.tiles; ++t) {
                    for (int column = 0; column < kPanel; column += kColumns) {
                        const Tile tile{kPacked ? weights : decoded,
                                        panel_bytes,
                                        column,
                                        blocks,
                                        activations(p, t, block),
                                        p.sums + panel * sums_stride + t * R * kPanel,
                                        sums_stride};
                        if constexpr (kPacked) {
                            ahead.address = run_tile<Packed<F>, kStreamed.vectors, R, kLines>(tile, ahead);
                        } else {
                            ahead.address = run_tile<Decoded<F>, kStreamed.vectors, R, kLines>(tile, ahead);
                        }
                    }
                }
            }
        }
    }

    // Many rows: decode a chunk of weights into the first-level cache, and pass all the rows by it.
    static void blocked(const Product& p) {
        constexpr int V = kBlocked.vectors, R = kBlocked.rows, kColumns = V * kLanes;
        constexpr int kPanels = divide_up(kColumns, kPanel);
        constexpr bool kToFloat32 = __is_same(F, Float8);  // it takes longer to convert than to multiply
        constexpr size_t kChunkBytes = kBlockedChunk * kPanel *
                                       (kToFloat32 ? 4
                                        : kFloat   ? kShape.bytes
                                                   : Decoded<F>::kBytes);
        constexpr int kLines = divide_up(R * sizeof(Activations<F>), 64 * kBreaths);
        alignas(64) uint8_t decoded[kPanels][kChunkBytes];
        const size_t panel_bytes = kBlockBytes * p.blocks, sums_stride = p.tiles * R * kPanel;
        const auto packed = [&](int panel, int block) {
            return p.panels + smaller(panel, p.panel_count - 1) * panel_bytes + block * kBlockBytes;
        };
        const int weight_lines = divide_up(kBlockedChunk * kBlockBytes, 64 * p.tiles);

        for (int block = 0; block < p.blocks; block += kBlockedChunk) {
            const int blocks = smaller(kBlockedChunk, p.blocks - block);
            for (int panel = 0; panel < p.panel_count; panel += kPanels) {
                const bool last_panels = panel + kPanels >= p.panel_count, last_chunk = block + blocks == p.blocks;
                Prefetcher<Level::kSecond> next_weights[kPanels];
                for (int i = 0; i < kPanels; ++i) {
                    if constexpr (kToFloat32) {
                        F::to_float32(packed(panel + i, block), blocks, decoded[i]);
                    } else if constexpr (kFloat) {
                        __builtin_memcpy(decoded[i], packed(panel + i, block), blocks * kBlockBytes);
                    } else {
                        Decoded<F>::decode(packed(panel + i, block), blocks, decoded[i]);
                    }
                    next_weights[i].address =
                        !last_panels  ? reinterpret_cast<uintptr_t>(packed(panel + kPanels + i, block))
                        : !last_chunk ? reinterpret_cast<uintptr_t>(packed(i, block + blocks))
                                      : reinterpret_cast<uintptr_t>(p.panels) + (p.panel_count + i) * panel_bytes;
                }
                for (int t = 0; t < p.tiles; ++t) {
                    for (auto& next : next_weights) next.advance(weight_lines);
                    const uint8_t* next_rows =
                        t + 1 < p.tiles ? activations(p, t + 1, block)
                                        : activations(p, 0, last_panels && !last_chunk ? block + blocks : block);
                    const Prefetcher<Level::kFirst> ahead{reinterpret_cast<uintptr_t>(next_rows),
                                                          R * sizeof(Activations<F>) / (kBreaths * kLines)};
                    for (int column = 0; column < kPanel; column += kColumns) {
                        const Tile tile{decoded[0],
                                        kChunkBytes,
                                        column,
                                        blocks,
                                        activations(p, t, block),
                                        p.sums + panel * sums_stride + t * R * kPanel,
                                        sums_stride};
                        if constexpr (kToFloat32) {
                            Loops<Float32>::template run_tile<Decoded<Float32>, V, R, kLines>(tile, ahead);
                        } else {
                            run_tile<Decoded<F>, V, R, kLines>(tile, ahead);
                        }
                    }
                }
            }
        }
    }

    static void multiply(const Product& p) {
        const int panels = p.streamed ? p.panel_count : round_up(p.panel_count, kPanelStep);
        __builtin_memset(p.sums, 0, sizeof(float) * panels * p.tiles * p.tile_rows * kPanel);
        if (!p.streamed) return blocked(p);
        with_constant<kStreamed.rows>(p.tile_rows, [&]<int R>() { streamed<R>(p); });
    }

    static constexpr WeightKernels kKernels{
        kShape.type,    kShape.block,  file_bytes<F>(), kShape.bytes,   sizeof(Activations<F>),
        kStreamed.rows, kBlocked.rows, pack<F>,         read_column<F>, prepare<F>,
        multiply};
};
