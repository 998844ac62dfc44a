// The row kernel: reductions with elementwise work before and after them. The threads that share a row keep
// its inputs in registers and evaluate the whole program once for each phase, of which the compiler keeps
// only what that phase needs. A phase finishes the reductions whose terms are known, and the last one stores.
// Besides the lists of program.cuh, render.py defines kLastPhase and:
//   TOTALS   X(n, dtype, reducer, the phase that finishes it)
//   PHASED   X(n, access, the first phase that reads this input)
//   UNIFORMS X(n, dtype), the values that are the same along a row, which `compute_uniforms` sets

struct Rows {
    Axes<kKeptRank> kept;
    Axes<kRowRank> along;
};

#define TOTAL_FIELD(n, T, Reducer, phase) T total##n;
#define UNIFORM_FIELD(n, T) T uniform##n;
struct RowValues {
    TOTALS(TOTAL_FIELD) UNIFORMS(UNIFORM_FIELD)
};
struct RowInputs : Inputs<kWidth> {
    RowValues row;
};

#define ROW_TERM_FIELD(n, T, Reducer, phase) Reducer::Term term##n[kWidth];
struct RowResults : Results<kWidth> {
    TOTALS(ROW_TERM_FIELD)
};

// combine_over_x needs shared memory of its own for each use, which `Use` gives it.
template <class Reducer, int Use> struct Combine {
    using State = typename Reducer::State;
    INLINE State operator()(State a, State b) const { return Reducer::combine(a, b); }
};

template <class Reducer, int Use> INLINE typename Reducer::State combine_over_row(typename Reducer::State state) {
    if constexpr (kInner) return combine_over_x(state, Reducer::identity(), Combine<Reducer, Use>{});
    else return combine_over_y(state, Combine<Reducer, 0>{});
}

// One thread's share of a row: packs member, member + members, ...
struct Share {
    Offsets origin;
    Count member, members, packs;
    RowValues row;
    RowInputs held[kHeld];

    INLINE bool has(int step) const { return member + step * members < packs; }

    // Past the row's end its first pack stands in, which keeps the loads and the arithmetic free of branches.
    INLINE Place<kWidth> place_at(const Rows& rows, int step) const {
        const Count pack = has(step) ? member + step * members : 0;
        return place_along<kWidth>(rows.along.locate(pack * kWidth, origin), rows.along.strides[0]);
    }
};

#define LOAD_IN_PHASE(n, access, phase) \
    if constexpr (phase == Phase) inputs.array##n = load_pack<n, access>(operands.array##n, place);
#define START(n, T, Reducer, phase) [[maybe_unused]] Reducer::State state##n = Reducer::identity();
#define ADD_TERMS(n, T, Reducer, phase) \
    if constexpr (phase == Phase) \
        state##n = absorb<kWidth>(Reducer{}, state##n, [&](int lane) { return results.term##n[lane]; });
#define FINISH(n, T, Reducer, phase) \
    if constexpr (phase == Phase) \
        share.row.total##n = convert<T>(Reducer::finish(combine_over_row<Reducer, n>(state##n), rows.along.size));
// An output that is repeated along the row has one value for the whole of it.
#define STORE_IN_ROW(n, T, access) \
    if constexpr (access != kRepeated) store_pack<n, access>(operands.array##n, place, results.array##n); \
    else if (step == 0 && share.member == 0) operands.array##n[place.lanes[0].of[n]] = results.array##n.lanes[0];

template <int Phase> INLINE void run_from(const Operands& operands, const Rows& rows, Share& share) {
    [[maybe_unused]] constexpr int Width = kWidth;
#pragma unroll
    for (int step = 0; step < kHeld; ++step) {
        [[maybe_unused]] const Place<kWidth> place = share.place_at(rows, step);
        [[maybe_unused]] RowInputs& inputs = share.held[step];
        PHASED(LOAD_IN_PHASE) POSITIONS(LOAD_POSITION)
    }
    compute_uniforms(operands, share.held[0], share.row);
    TOTALS(START)
#pragma unroll
    for (int step = 0; step < kHeld; ++step) {
        RowResults results;
        share.held[step].row = share.row;
#pragma unroll
        for (int lane = 0; lane < kWidth; ++lane) compute(operands, share.held[step], results, lane);
        if (!share.has(step)) continue;
        TOTALS(ADD_TERMS)
        if constexpr (Phase == kLastPhase) {
            const Place<kWidth> place = share.place_at(rows, step);
            OUTPUTS(STORE_IN_ROW)
        }
    }
    TOTALS(FINISH)
    if constexpr (Phase < kLastPhase) run_from<Phase + 1>(operands, rows, share);
}

// With rows innermost in memory, threadIdx.x runs along one. Otherwise it picks among neighboring rows.
extern "C" __global__ void __launch_bounds__(kThreads) dlbridge_rows(PARAMETERS Rows rows) {
    const Operands operands{ARGUMENTS};
    const Count row = kInner ? Count(blockIdx.x) * blockDim.y + threadIdx.y
                             : Count(blockIdx.x) * blockDim.x + threadIdx.x;
    // Threads past the last row get an empty one, as they must still reach the barriers.
    const bool exists = row < rows.kept.size;
    Share share{rows.kept.locate(exists ? row : 0), kInner ? threadIdx.x : threadIdx.y,
                kInner ? blockDim.x : blockDim.y, exists ? rows.along.size / kWidth : 0, {}, {}};
    run_from<0>(operands, rows, share);
}
