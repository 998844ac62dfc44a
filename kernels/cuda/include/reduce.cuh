// The reduction kernel. When gridDim.y blocks share a result they leave partial totals, and a second launch
// merges those. There are no atomics, so the order of the arithmetic is fixed.

struct Reduction {
    Axes<kKeptRank> kept;
    Axes<kReducedRank> reduced;
};

#define STATE_FIELD(n, T, Reducer) \
    Reducer::State array##n; \
    static_assert(sizeof(Reducer::State) <= kStateBytes, "the workspace has no room for this State");
struct Totals {
    REDUCTIONS(STATE_FIELD)
};

#define IDENTITY(n, T, Reducer) Reducer::identity(),
INLINE Totals empty_totals() { return {REDUCTIONS(IDENTITY)}; }

#define COMBINE(n, T, Reducer) Reducer::combine(a.array##n, b.array##n),
struct CombineTotals {
    INLINE Totals operator()(const Totals& a, const Totals& b) const { return {REDUCTIONS(COMBINE)}; }
};

#define ABSORB(n, T, Reducer) \
    totals.array##n = \
        absorb<Width>(Reducer{}, totals.array##n, [&](int lane) { return terms[lane].array##n; });
template <int Width> INLINE void absorb_terms(Totals& totals, const Terms* terms) { REDUCTIONS(ABSORB) }

// Combines each of Width totals over threadIdx.y. They share their barriers if shared memory has room.
template <int Width> INLINE void combine_columns(Totals* totals) {
    if constexpr (Width > 1 && (Width + 1) * sizeof(Totals) * kThreads > 48 * 1024) {
#pragma unroll
        for (int lane = 0; lane < Width; ++lane) combine_columns<1>(totals + lane);
    } else {
        struct Columns {
            Totals of[Width];
        } columns;
        memcpy(&columns, totals, sizeof(columns));
        columns = combine_over_y(columns, [](Columns a, const Columns& b) {
#pragma unroll
            for (int lane = 0; lane < Width; ++lane) a.of[lane] = CombineTotals{}(a.of[lane], b.of[lane]);
            return a;
        });
        memcpy(totals, &columns, sizeof(columns));
    }
}

#define FINISH(n, T, Reducer) \
    operands.array##n[offsets.of[n]] = convert<T>(Reducer::finish(totals.array##n, reduction.reduced.size));
INLINE void deliver(const Operands& operands, const Reduction& reduction, Totals* partials, Count result,
                    const Totals& totals) {
    if (gridDim.y > 1) {
        partials[blockIdx.y * reduction.kept.size + result] = totals;
    } else {
        const Offsets offsets = reduction.kept.locate(result);
        REDUCTIONS(FINISH)
    }
}

// Evaluates this thread's share of `count` packs. It is one of `members` in its block, and gridDim.y blocks
// take turns.
template <class Locate, class Accumulate>
INLINE void sweep(const Operands& operands, Count member, Count members, Count count, Locate locate,
                  Accumulate accumulate) {
    for_each_pack<kUnroll>(
        member + blockIdx.y * members * kUnroll, members, gridDim.y * members * kUnroll, count,
        [&](Count pack) { return load_inputs(operands, locate(pack)); },
        [&](Count pack, const Inputs<kWidth>& inputs) {
            accumulate(evaluate(operands, inputs, locate(pack)));
        });
}

// Shows the compiler that an input is constant along the row, so that it is loaded once.
#define PIN(n, T, access) if (access == kRepeated && kReducedRank == 1) first.of[n] = origin.of[n];

// The reduced axes are innermost in memory: threadIdx.y picks a result and threadIdx.x runs along it.
INLINE void reduce_inner(const Operands& operands, const Reduction& reduction, Totals* partials) {
    const auto& reduced = reduction.reduced;
    const Count result = Count(blockIdx.x) * blockDim.y + threadIdx.y;
    Totals totals = empty_totals();
    if (result < reduction.kept.size) {
        const Offsets origin = reduction.kept.locate(result);
        const Cut<kWidth> cut(origin.of[kLeadArray], reduced.size);
        sweep(
            operands, threadIdx.x, blockDim.x, cut.packs,
            [&](Count pack) {
                Offsets first = reduced.locate(cut.start(pack), origin);
                INPUTS(PIN)
                return place_along<kWidth>(first, reduced.strides[0]);
            },
            [&](const Results<kWidth>& results) { absorb_terms<kWidth>(totals, results.terms); });
#pragma unroll 1
        for (Count index = threadIdx.x; blockIdx.y == 0 && index < cut.loose; index += blockDim.x) {
            const Place<1> place{{reduced.locate(cut.loose_position(index), origin)}};
            absorb_terms<1>(totals, evaluate(operands, load_inputs(operands, place), place).terms);
        }
    }
    totals = combine_over_x(totals, empty_totals(), CombineTotals{});
    if (result < reduction.kept.size && threadIdx.x == 0) {
        deliver(operands, reduction, partials, result, totals);
    }
}

// A kept axis is innermost in memory: threadIdx.x picks kWidth results and threadIdx.y runs along them.
INLINE void reduce_outer(const Operands& operands, const Reduction& reduction, Totals* partials) {
    const Count result = (Count(blockIdx.x) * blockDim.x + threadIdx.x) * kWidth;
    Totals totals[kWidth];
#pragma unroll
    for (int lane = 0; lane < kWidth; ++lane) totals[lane] = empty_totals();
    if (result < reduction.kept.size) {
        const Offsets origin = reduction.kept.locate(result);
        sweep(
            operands, threadIdx.y, blockDim.y, reduction.reduced.size,
            [&](Count index) {
                return place_along<kWidth>(reduction.reduced.locate(index, origin),
                                           reduction.kept.strides[0]);
            },
            [&](const Results<kWidth>& results) {
#pragma unroll
                for (int lane = 0; lane < kWidth; ++lane) absorb_terms<1>(totals[lane], results.terms + lane);
            });
    }
    combine_columns<kWidth>(totals);
    if (result >= reduction.kept.size || threadIdx.y > 0) return;
#pragma unroll
    for (int lane = 0; lane < kWidth; ++lane) {
        deliver(operands, reduction, partials, result + lane, totals[lane]);
    }
}

INLINE void merge_partials(const Operands& operands, const Reduction& reduction, Totals* partials,
                           Count parts) {
    const CombineTotals combine;
    const Count result = Count(blockIdx.x) * blockDim.x + threadIdx.x, results = reduction.kept.size;
    Totals totals = empty_totals();
    if (result < results) {
        for_each_pack<kMergeUnroll>(
            threadIdx.y, blockDim.y, blockDim.y * kMergeUnroll, parts,
            [&](Count part) { return partials[part * results + result]; },
            [&](Count, const Totals& partial) { totals = combine(totals, partial); });
    }
    combine_columns<1>(&totals);
    if (result < results && threadIdx.y == 0) deliver(operands, reduction, partials, result, totals);
}

// Both passes are one function so that they cost one compile. `parts_to_merge` is 0 in the first.
extern "C" __global__ void __launch_bounds__(kThreads, kFewestResidentBlocks)
    dlbridge_reduce(PARAMETERS Totals* partials, Reduction reduction, Count parts_to_merge) {
    const Operands operands{ARGUMENTS};
    if (parts_to_merge) merge_partials(operands, reduction, partials, parts_to_merge);
    else if constexpr (kInner) reduce_inner(operands, reduction, partials);
    else reduce_outer(operands, reduction, partials);
}
