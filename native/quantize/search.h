// The search for scales. A group of values is stored as value = scale * level + offset, with levels from a fixed grid.
//
// For given levels, the best scale and offset are a weighted least-squares fit. So the search tries several ways to lay
// the grid over the group, fits a line to the levels that each gives, and keeps the line with the least error.
#pragma once

// How far, in levels, the outermost value is placed beyond the grid's end: `count` tries, `step` apart, from `first`.
struct Reach {
    float first, step;
    int count;
    float operator[](int index) const { return first + step * index; }
};

// A grid that starts at zero needs an offset, and the others have none. On SmolLM2's weights, half as many tries again
// lower the error by about 0.1%.
template <int Low, int High>
struct Integers {
    static constexpr float kLow = Low, kHigh = High;
    static constexpr bool kAffine = Low == 0;
    static constexpr Reach kReach = kAffine     ? (High < 8 ? Reach{-0.3f, 0.4f, 3} : Reach{-0.8f, 0.4f, 4})
                                    : High < 8  ? Reach{-0.8f, 0.3f, 7}
                                    : High < 16 ? Reach{-1.8f, 0.3f, 9}
                                                : Reach{-3.6f, 0.35f, 12};
    static F32 nearest(F32 x) { return rounded(clamped(x, Low, High)); }
    static I32 code(F32 x) { return to_int(nearest(x)) - Low; }
};

template <int... Levels>
struct Codebook {
    static constexpr int kCount = sizeof...(Levels);
    static constexpr float kLevels[kCount] = {Levels...};
    static constexpr float kLow = kLevels[0], kHigh = kLevels[kCount - 1];
    static constexpr bool kAffine = false;
    static constexpr Reach kReach{-16, 5, 8};

    static F32 nearest(F32 x) {
        F32 level = all(kLow);
#pragma GCC unroll 16
        for (int i = 1; i < kCount; ++i) level = x > (kLevels[i - 1] + kLevels[i]) / 2 ? all(kLevels[i]) : level;
        return level;
    }
    static I32 code(F32 x) {
        I32 index{};
#pragma GCC unroll 16
        for (int i = 1; i < kCount; ++i) index -= x > (kLevels[i - 1] + kLevels[i]) / 2;
        return index;
    }
};

struct Line {
    F32 scale, offset{};
};

// The line with the least error so far. NaN, which a degenerate group can give, is never less.
struct Best {
    Line line;
    F32 error = all(__builtin_inff());

    void consider(const Line& other, F32 other_error) {
        const I32 better = other_error < error;
        line = {better ? other.scale : line.scale, better ? other.offset : line.offset};
        error = better ? other_error : error;
    }
};

// Weighted sums over a group, of its values x and their levels q.
struct Sums {
    F32 w{}, wx{}, wq{}, wqq{}, wxq{};

    Line through_zero() const { return {wxq / wqq}; }
    Line fitted() const {
        const F32 scale = (w * wxq - wq * wx) / (w * wqq - wq * wq);
        return {scale, (wx - scale * wq) / w};
    }
    // Less the weighted sum of x², which is the same for every line.
    F32 error(const Line& line) const {
        return line.scale * (line.scale * wqq + 2 * (line.offset * wq - wxq)) +
               line.offset * (line.offset * w - 2 * wx);
    }
};

template <class Grid, int Size>
class Group {
  public:
    Group(const F32* values, const F32* weights) : x_(values), w_(weights) {}

    F32 extreme() const { return fold(further); }
    F32 lowest() const { return fold(at_most); }
    F32 highest() const { return fold(at_least); }

    // With `sunk`, the offset may not be positive.
    Line search(bool sunk) const {
        const Sums totals = this->totals();
        Best best{};
        const auto attempt = [&](const Line& placed) {
            const Sums found = sums(placed, totals);
            Line line = found.through_zero();
            if constexpr (Grid::kAffine) {
                const Line free = found.fitted();
                const I32 allowed = free.scale > 0 && free.offset <= (sunk ? 0 : __builtin_inff());
                line = {allowed ? free.scale : line.scale, allowed ? free.offset : line.offset};
            }
            best.consider(line, found.error(line));
        };
        constexpr Reach reach = Grid::kReach;
        if constexpr (Grid::kAffine) {
            const F32 low = sunk ? at_most(lowest(), F32{}) : lowest(), range = highest() - low;
            const Line spanning{range / Grid::kHigh, low};  // exact for a constant group, which has no fit
            best.consider(spanning, sums(spanning, totals).error(spanning));
            for (int i = 0; i < reach.count * reach.count; ++i) {
                const float below = reach[i / reach.count], above = reach[i % reach.count];
                const F32 scale = range / (Grid::kHigh + below + above);
                attempt({scale, low + below * scale});
            }
        } else {
            // The grid is lopsided, so the scale's sign is a choice too.
            const F32 outermost = extreme();
            attempt({outermost / Grid::kLow});
            for (int i = 0; i < 2 * reach.count; ++i)
                attempt({outermost / (i % 2 ? Grid::kHigh + reach[i / 2] : Grid::kLow - reach[i / 2])});
        }
        for (int round = 0; round < 2; ++round) attempt(best.line);  // a better line may move some levels
        return best.line;
    }

    Sums totals() const {
        Sums sums;
        for (int i = 0; i < Size; ++i) sums.w += w_[i], sums.wx += w_[i] * x_[i];
        return sums;
    }

    // Adds the sums of the levels that `line` gives to the `totals`.
    Sums sums(const Line& line, Sums totals) const {
        const F32 per_level = inverse(line.scale);
        for (int i = 0; i < Size; ++i) {
            const F32 q = Grid::nearest(shifted(i, line) * per_level), wq = w_[i] * q;
            if constexpr (Grid::kAffine) totals.wq += wq;
            totals.wqq += wq * q;
            totals.wxq += wq * x_[i];
        }
        return totals;
    }

    F32 error(const Line& line) const {
        const F32 per_level = inverse(line.scale);
        F32 total{};
        for (int i = 0; i < Size; ++i) {
            const F32 miss = shifted(i, line) - line.scale * Grid::nearest(shifted(i, line) * per_level);
            total += w_[i] * miss * miss;
        }
        return total;
    }

    void encode(const Line& line, I32* codes) const {
        const F32 per_level = inverse(line.scale);
        for (int i = 0; i < Size; ++i) codes[i] = Grid::code(shifted(i, line) * per_level);
    }

  private:
    F32 shifted(int i, const Line& line) const { return Grid::kAffine ? x_[i] - line.offset : x_[i]; }
    F32 fold(auto combine) const {
        F32 result = x_[0];
        for (int i = 1; i < Size; ++i) result = combine(result, x_[i]);
        return result;
    }

    const F32 *x_, *w_;
};

// 256 values whose groups' scales and offsets are themselves small integers, times two halves for the whole block.
template <class Grid, int Size, class Steps>
struct Superblock {
    static constexpr int kGroups = 256 / Size;
    Line unit;            // what one step of a group's scale and offset is worth; the latter is stored negated
    Line steps[kGroups];  // whole numbers
    I32 codes[256];

    Superblock(const F32* values, const F32* weights) {
        const auto group = [&](int g) { return Group<Grid, Size>(values + g * Size, weights + g * Size); };
        Line ideal[kGroups], widest{};
        for (int g = 0; g < kGroups; ++g) {
            ideal[g] = group(g).search(true);
            widest = {further(widest.scale, ideal[g].scale), further(widest.offset, ideal[g].offset)};
        }
        constexpr float kLongest = Grid::kAffine ? Steps::kHigh : Steps::kLow;
        unit = {as_half(widest.scale / kLongest), as_half(widest.offset / kLongest)};

        Sums sums[kGroups];
        for (int g = 0; g < kGroups; ++g) {
            steps[g] = choose_steps(group(g), ideal[g]);
            sums[g] = group(g).sums(line(steps[g]), group(g).totals());
        }
        refit_unit(sums);
        for (int g = 0; g < kGroups; ++g) group(g).encode(line(steps[g]), codes + g * Size);
    }

    I32 scale_code(int g) const { return Steps::code(steps[g].scale); }
    I32 offset_code(int g) const { return Steps::code(steps[g].offset); }

  private:
    Line line(const Line& step) const { return {unit.scale * step.scale, unit.offset * step.offset}; }

    // Tries the neighbours of the ideal line. The offset follows the scale, so that the grid's middle stays in place.
    Line choose_steps(const Group<Grid, Size>& group, const Line& ideal) const {
        const F32 middle = ideal.offset + ideal.scale * (Grid::kHigh / 2);
        Best best{};
        for (int change = -1; change <= 1; ++change) {
            const F32 scale = Steps::nearest(ideal.scale * inverse(unit.scale) + float(change));
            const F32 offset = (middle - unit.scale * scale * (Grid::kHigh / 2)) * inverse(unit.offset);
            for (int side = 0; side <= Grid::kAffine; ++side) {
                const Line step{scale, Grid::kAffine ? Steps::nearest(offset + (side - 0.5f)) : F32{}};
                best.consider(step, group.error(line(step)));
            }
        }
        return best.line;
    }

    // Least squares once more, now that the steps and levels are known.
    void refit_unit(const Sums (&groups)[kGroups]) {
        Sums block;
        for (int g = 0; g < kGroups; ++g) {
            const auto [a, b] = steps[g];
            block.w += b * b * groups[g].w, block.wx += b * groups[g].wx, block.wq += a * b * groups[g].wq;
            block.wqq += a * a * groups[g].wqq, block.wxq += a * groups[g].wxq;
        }
        const Line fit = Grid::kAffine ? block.fitted() : block.through_zero();
        const Line stored{as_half(fit.scale), as_half(fit.offset)};
        Best best{unit, block.error(unit)};
        best.consider(stored, block.error(stored));
        unit = best.line;
    }
};
