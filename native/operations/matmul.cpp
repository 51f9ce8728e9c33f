// Matrix products: prepares the activations once for each weight type, then shares out the panels.
#include <algorithm>
#include <utility>

#include "operations.h"

namespace forerun {
namespace {

// A blocked task's sums and its chunk of activations should stay in the second-level cache.
constexpr int kBlockedPanels = 8, kBlockedRows = 264;
constexpr size_t kStreamedTaskBytes = 32 << 10;  // a few microseconds, so that the threads finish together

// The step's rows, as one weight type's tiles want them.
struct Prepared {
    const WeightKernels* kernels;
    int blocks;
    int tiles = 0, tile_rows = 0;
    uint8_t* data = nullptr;

    void arrange(int rows) {
        tile_rows = rows <= kStreamedRows ? divide_up(rows, divide_up(rows, kernels->streamed_tile_rows))
                                          : kernels->blocked_tile_rows;
        tiles = divide_up(rows, tile_rows);
    }
    size_t block_stride() const { return kernels->activation_bytes * tile_rows; }
    size_t tile_bytes() const { return block_stride() * blocks; }
    void write(int row, const float* x) const {
        uint8_t* first = data + row / tile_rows * tile_bytes() + row % tile_rows * kernels->activation_bytes;
        kernels->prepare(x, blocks, first, block_stride());
    }
};

// How one projection is cut into tasks.
struct Tasks {
    int panels, rows;  // of one task
    int across, count;
};

class MatMul {
  public:
    MatMul(const Buffer& x, std::optional<Norm> norm, std::vector<Projection> projections)
        : x_(x), norm_(std::move(norm)), projections_(std::move(projections)), tasks_(projections_.size()) {
        require(!norm_ || norm_->weight.size() == static_cast<size_t>(x.width), "a norm does not fit");
        for (const Projection& p : projections_) {
            require(p.bias.empty() || p.bias.size() == static_cast<size_t>(p.out->width), "a bias does not fit");
            require(!p.residual || p.residual->width == p.out->width, "a residual does not fit");
            for (const Matrix* matrix : {p.matrix, p.gate}) {
                if (!matrix) continue;
                require(matrix->inputs() == x.width && matrix->outputs() == p.out->width, "a matrix does not fit");
                if (!prepared_for(*matrix)) prepared_.push_back({&matrix->kernels(), matrix->blocks()});
            }
        }
    }

    void operator()(Step& step) {
        prepare(step);
        step.pool.run(plan(step), [&](int task, int thread) {
            size_t which = 0;
            while (task >= tasks_[which].count) task -= tasks_[which++].count;
            project(step, projections_[which], tasks_[which], task, step.scratch(thread));
        });
    }

  private:
    const Prepared* prepared_for(const Matrix& matrix) const {
        const auto found = std::ranges::find(prepared_, &matrix.kernels(), &Prepared::kernels);
        return found == prepared_.end() ? nullptr : &*found;
    }

    void prepare(Step& step) {
        size_t bytes = 0;
        for (Prepared& p : prepared_) {
            p.arrange(step.rows);
            bytes += align_up(p.tiles * p.tile_bytes());
        }
        step.shared_scratch.reserve(bytes);
        uint8_t* next = step.shared_scratch.data();
        for (Prepared& p : prepared_) p.data = std::exchange(next, next + align_up(p.tiles * p.tile_bytes()));

        step.reserve_thread_scratch(x_.width * sizeof(float));
        step.each_row(step.rows, x_.width, [&](int row, int thread) {
            const float* x = x_.row(row);
            if (norm_) {
                step.kernels.rms_norm(x, norm_->weight.data(), x_.width, norm_->epsilon, step.scratch<float>(thread));
                x = step.scratch<float>(thread);
            }
            for (const Prepared& p : prepared_) {
                // The last row also fills up its tile: stale bytes could read as subnormals, which are slow.
                const int end = row + 1 < step.rows ? row + 1 : p.tiles * p.tile_rows;
                for (int copy = row; copy < end; ++copy) p.write(copy, x);
            }
        });
    }

    // Returns the number of tasks.
    int plan(Step& step) {
        constexpr int kWholeTiles = 24;  // a multiple of every blocked tile's rows
        const int row_blocks = divide_up(step.rows, kBlockedRows);
        size_t scratch = 0;
        int total = 0;
        for (size_t i = 0; i < projections_.size(); ++i) {
            const Projection& p = projections_[i];
            Tasks& tasks = tasks_[i];
            tasks.rows = round_up(divide_up(step.rows, row_blocks), kWholeTiles);
            if (step.rows <= kStreamedRows) {
                tasks.panels = static_cast<int>(1 + kStreamedTaskBytes / p.matrix->panel_bytes());
            } else {
                const bool plenty = p.matrix->panel_count() * row_blocks >= 8 * kBlockedPanels * step.pool.size();
                tasks.panels = plenty ? kBlockedPanels : kPanelStep;
            }
            tasks.across = divide_up(p.matrix->panel_count(), tasks.panels);
            tasks.count = tasks.across * divide_up(step.rows, tasks.rows);
            total += tasks.count;
            const size_t packing =
                std::max(p.matrix->scratch_bytes(tasks.panels), p.gate ? p.gate->scratch_bytes(tasks.panels) : 0);
            scratch = std::max(scratch, 2 * sums_size(tasks) * sizeof(float) + packing);
        }
        step.reserve_thread_scratch(scratch);
        return total;
    }

    static size_t sums_size(const Tasks& tasks) { return static_cast<size_t>(tasks.panels) * tasks.rows * kPanel; }

    void project(const Step& step, const Projection& p, const Tasks& tasks, int task, uint8_t* scratch) const {
        const int panel = task % tasks.across * tasks.panels,
                  panels = std::min(tasks.panels, p.matrix->panel_count() - panel);
        const int row = task / tasks.across * tasks.rows, rows = std::min(tasks.rows, step.rows - row);
        float *sums = reinterpret_cast<float*>(scratch), *gates = sums + sums_size(tasks);
        uint8_t* packing = reinterpret_cast<uint8_t*>(gates + sums_size(tasks));

        // Returns the stride between the panels of `into`.
        const auto multiply = [&](const Matrix& matrix, float* into) -> size_t {
            const Prepared& x = *prepared_for(matrix);
            const int tiles = divide_up(rows, x.tile_rows);
            matrix.kernels().multiply({.panels = matrix.panels(panel, panels, packing),
                                       .panel_count = panels,
                                       .blocks = x.blocks,
                                       .activations = x.data + row / x.tile_rows * x.tile_bytes(),
                                       .tiles = tiles,
                                       .tile_rows = x.tile_rows,
                                       .streamed = step.rows <= kStreamedRows,
                                       .sums = into});
            return tiles * x.tile_rows * kPanel;
        };
        const int column = panel * kPanel;
        step.kernels.finish({.sums = sums,
                             .gates = p.gate ? gates : nullptr,
                             .sums_stride = multiply(*p.matrix, sums),
                             .gates_stride = p.gate ? multiply(*p.gate, gates) : 0,
                             .bias = p.bias.empty() ? nullptr : p.bias.data() + column,
                             .residual = p.residual ? p.residual->row(row) + column : nullptr,
                             .residual_stride = p.residual ? p.residual->stride : 0,
                             .out = p.out->row(row) + column,
                             .out_stride = p.out->stride,
                             .rows = rows,
                             .columns = std::min(panels * kPanel, p.out->width - column)});
    }

    const Buffer& x_;
    std::optional<Norm> norm_;
    std::vector<Projection> projections_;
    std::vector<Prepared> prepared_;
    std::vector<Tasks> tasks_;
};

}  // namespace

Operation matmul(const Buffer& x, std::optional<Norm> norm, std::vector<Projection> projections) {
    return MatMul(x, std::move(norm), std::move(projections));
}

}  // namespace forerun
