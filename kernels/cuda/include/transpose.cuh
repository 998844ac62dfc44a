// The elementwise kernel for inputs whose memory order is not the result's. A block reads one tile of each
// STAGED input down its columns into shared memory, then evaluates along its rows, so both sides coalesce.

struct Tiling {
    Divisor tiles_across, tiles_down;
    Count columns, rows;
    Offsets column_strides, row_strides;
    Axes<kRank> batch;
};

// A walk over one tile in packs, with `Fast` elements to a line. No pack straddles the array's edge.
template <int Width, int Fast, int Slow> struct Walk {
    static constexpr int kSteps = (Fast * Slow / Width + kThreads - 1) / kThreads;
    Offsets origin, fast_strides, slow_strides;
    Count fast_left, slow_left;

    // Divisions that come out even are taken apart, which leaves constants between a thread's elements.
    static constexpr bool kLanesInLine = Fast % Width == 0, kStepsAreLines = kThreads * Width % Fast == 0;

    static INLINE uint32 uneven(int step, int lane) {
        return ((kStepsAreLines ? 0 : step * kThreads) + threadIdx.x) * Width + (kLanesInLine ? 0 : lane);
    }

    static INLINE uint32 fast(int step, int lane) {
        return uneven(step, lane) % Fast + (kLanesInLine ? lane : 0);
    }

    static INLINE uint32 slow(int step, int lane) {
        return uneven(step, lane) / Fast + (kStepsAreLines ? step * (kThreads * Width / Fast) : 0);
    }

    static INLINE bool in_tile(int step) {
        return (step + 1) * kThreads * Width <= Fast * Slow || slow(step, 0) < Slow;
    }

    INLINE bool covers(int step) const {
        return in_tile(step) && fast(step, 0) < fast_left && slow(step, 0) < slow_left;
    }

    INLINE Place<Width> place(int step) const {
        Place<Width> place;
#pragma unroll
        for (int lane = 0; lane < Width; ++lane) {
            place.lanes[lane] =
                origin.moved(fast_strides, fast(step, lane)).moved(slow_strides, slow(step, lane));
        }
        return place;
    }

    // Outside the array the tile's first element is read instead. A branch would serialize the loads.
    INLINE Place<Width> readable(int step) const {
        return covers(step) ? place(step) : place_along<Width>(origin, {});
    }
};

using ColumnWalk = Walk<kStagedWidth, kTileRows, kTileColumns>;
using RowWalk = Walk<kWidth, kTileColumns, kTileRows>;

template <class T> struct alignas(16) Tile {
    // One bank of padding spreads a row over the banks. A few channels need none, and stay contiguous.
    static constexpr int kPerBank = (sizeof(T) + 3) / sizeof(T);
    static constexpr int kPitch = kTileRows < 8 ? kTileRows : kTileRows + kPerBank;
    // The most elements of a pack that are adjacent and aligned in here.
    static constexpr int kChunk = kPitch == kTileRows || kStagedWidth < kPerBank ? kStagedWidth : kPerBank;
    T cells[kTileColumns * kPitch];

    template <int Array, Access How> INLINE void fill(const T* data, const ColumnWalk& walk) {
        Pack<T, kStagedWidth> packs[ColumnWalk::kSteps];
#pragma unroll
        for (int step = 0; step < ColumnWalk::kSteps; ++step) {
            packs[step] = load_pack<Array, How>(data, walk.readable(step));
        }
#pragma unroll
        for (int step = 0; step < ColumnWalk::kSteps; ++step) {
            if (!walk.in_tile(step)) continue;
#pragma unroll
            for (int lane = 0; lane < kStagedWidth; lane += kChunk) {
                Pack<T, kChunk> chunk;
                memcpy(&chunk, &packs[step].lanes[lane], sizeof(chunk));
                *reinterpret_cast<Pack<T, kChunk>*>(
                    &cells[walk.slow(step, lane) * kPitch + walk.fast(step, lane)]) = chunk;
            }
        }
    }

    INLINE Pack<T, kWidth> take(int step) const {
        Pack<T, kWidth> pack;
        if constexpr (kPitch == kTileRows && kTileColumns == kThreads * kWidth) {
            // Each step is one channel of the same pixels, read as vectors and picked from registers.
            Pack<T, kWidth> pixels[kTileRows];
#pragma unroll
            for (int part = 0; part < kTileRows; ++part) {
                pixels[part] =
                    reinterpret_cast<const Pack<T, kWidth>*>(cells)[threadIdx.x * kTileRows + part];
            }
#pragma unroll
            for (int lane = 0, cell = step; lane < kWidth; ++lane, cell += kTileRows) {
                pack.lanes[lane] = pixels[cell / kWidth].lanes[cell % kWidth];
            }
        } else {
#pragma unroll
            for (int lane = 0; lane < kWidth; ++lane) {
                pack.lanes[lane] = cells[RowWalk::fast(step, lane) * kPitch + RowWalk::slow(step, lane)];
            }
        }
        return pack;
    }
};

#define FILL_TILE(n, T, access) \
    __shared__ Tile<T> tile##n; \
    tile##n.fill<n, access>(array##n, down);
#define TAKE_FROM_TILE(n, T, access) inputs[step].array##n = tile##n.take(step);

extern "C" __global__ void __launch_bounds__(kThreads, kFewestResidentBlocks)
    dlbridge_transpose(PARAMETERS Tiling tiling) {
    const Operands operands{ARGUMENTS};
    Count block = blockIdx.x;
    const Count column = tiling.tiles_across.split(block) * kTileColumns;
    const Count row = tiling.tiles_down.split(block) * kTileRows;
    const Offsets origin =
        tiling.batch.locate(block).moved(tiling.column_strides, column).moved(tiling.row_strides, row);
    const Count columns_left = tiling.columns - column, rows_left = tiling.rows - row;
    const ColumnWalk down{origin, tiling.row_strides, tiling.column_strides, rows_left, columns_left};
    const RowWalk across{origin, tiling.column_strides, tiling.row_strides, columns_left, rows_left};

    STAGED(FILL_TILE)
    Inputs<kWidth> inputs[RowWalk::kSteps];
#pragma unroll
    for (int step = 0; step < RowWalk::kSteps; ++step) {
        inputs[step] = load_inputs(operands, across.readable(step));
    }
    __syncthreads();
#pragma unroll
    for (int step = 0; step < RowWalk::kSteps; ++step) {
        if (across.in_tile(step)) {
            STAGED(TAKE_FROM_TILE)
        }
    }
#pragma unroll
    for (int step = 0; step < RowWalk::kSteps; ++step) {
        if (across.covers(step)) evaluate(operands, inputs[step], across.place(step));
    }
}
