// The elementwise kernel for inputs whose memory order is not the result's. A block reads one tile of each
// STAGED input down its columns into shared memory, then evaluates along its rows, so both sides coalesce.

struct Tiling {
    Divisor tiles_across, tiles_down;
    Count columns, rows;
    Offsets column_strides, row_strides;
    Axes<kRank> batch;
};

// A walk over one tile in packs, with `Fast` elements to a line. A pack is wholly inside the array or outside.
template <int Width, int Fast, int Slow> struct Walk {
    static constexpr int kSteps = (Fast * Slow / Width + kThreads - 1) / kThreads;
    Offsets origin, fast_strides, slow_strides;
    Count fast_left, slow_left;

    static INLINE uint32 fast(int step, int lane) {
        const uint32 first = (step * kThreads + threadIdx.x) * Width;
        return Fast % Width == 0 ? first % Fast + lane : (first + lane) % Fast;
    }

    static INLINE uint32 slow(int step, int lane) {
        return ((step * kThreads + threadIdx.x) * Width + (Fast % Width == 0 ? 0 : lane)) / Fast;
    }

    INLINE bool covers(int step) const {
        return fast(step, 0) < fast_left && slow(step, 0) < minimum<Count>(slow_left, Slow);
    }

    INLINE Place<Width> place(int step) const {
        Place<Width> place;
#pragma unroll
        for (int lane = 0; lane < Width; ++lane) {
            place.lanes[lane] = origin.moved(fast_strides, fast(step, lane)).moved(slow_strides, slow(step, lane));
        }
        return place;
    }
};

using ColumnWalk = Walk<kStagedWidth, kTileRows, kTileColumns>;
using RowWalk = Walk<kWidth, kTileColumns, kTileRows>;

template <class T> struct Tile {
    // One bank of padding spreads a row over the banks.
    static constexpr int kPitch = kTileRows < 8 ? kTileRows : kTileRows + (sizeof(T) + 3) / sizeof(T);
    T cells[kTileColumns][kPitch];

    template <int Array, Access How> INLINE void fill(const T* data, const ColumnWalk& walk) {
        Pack<T, kStagedWidth> packs[ColumnWalk::kSteps];
#pragma unroll
        for (int step = 0; step < ColumnWalk::kSteps; ++step) {
            if (walk.covers(step)) packs[step] = load_pack<Array, How>(data, walk.place(step));
        }
#pragma unroll
        for (int step = 0; step < ColumnWalk::kSteps; ++step) {
            if (!walk.covers(step)) continue;
#pragma unroll
            for (int lane = 0; lane < kStagedWidth; ++lane) {
                cells[walk.slow(step, lane)][walk.fast(step, lane)] = packs[step].lanes[lane];
            }
        }
    }

    INLINE Pack<T, kWidth> take(int step) const {
        Pack<T, kWidth> pack;
#pragma unroll
        for (int lane = 0; lane < kWidth; ++lane) {
            pack.lanes[lane] = cells[RowWalk::fast(step, lane)][RowWalk::slow(step, lane)];
        }
        return pack;
    }
};

#define FILL_TILE(n, T, access) \
    __shared__ Tile<T> tile##n; \
    tile##n.fill<n, access>(array##n, down);
#define TAKE_FROM_TILE(n, T, access) inputs[step].array##n = tile##n.take(step);

extern "C" __global__ void __launch_bounds__(kThreads) dlbridge_transpose(PARAMETERS Tiling tiling) {
    const Operands operands{ARGUMENTS};
    Count block = blockIdx.x;
    const Count column = tiling.tiles_across.split(block) * kTileColumns;
    const Count row = tiling.tiles_down.split(block) * kTileRows;
    const Offsets origin = tiling.batch.locate(block).moved(tiling.column_strides, column).moved(tiling.row_strides, row);
    const Count columns_left = tiling.columns - column, rows_left = tiling.rows - row;
    const ColumnWalk down{origin, tiling.row_strides, tiling.column_strides, rows_left, columns_left};
    const RowWalk across{origin, tiling.column_strides, tiling.row_strides, columns_left, rows_left};

    STAGED(FILL_TILE)
    Inputs<kWidth> inputs[RowWalk::kSteps];
#pragma unroll
    for (int step = 0; step < RowWalk::kSteps; ++step) {
        if (across.covers(step)) inputs[step] = load_inputs(operands, across.place(step));
    }
    __syncthreads();
#pragma unroll
    for (int step = 0; step < RowWalk::kSteps; ++step) {
        if (!across.covers(step)) continue;
        STAGED(TAKE_FROM_TILE)
        evaluate(operands, inputs[step], across.place(step));
    }
}
