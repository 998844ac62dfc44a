// The reduction kernel. When gridDim.y blocks share a result they leave partial totals, and a second launch
// merges those. There are no atomics, so the order of the arithmetic is fixed.

struct Reduction {
    Axes<kKeptRank> kept;
    Axes<kReducedRank> reduced;
};

#define IDENTITY(n, T, Reducer) Reducer::identity(),
INLINE Totals empty_totals() { return {REDUCTIONS(IDENTITY)}; }

#define COMBINE(n, T, Reducer) Reducer::combine(a.array##n, b.array##n),
struct CombineTotals {
    INLINE Totals operator()(const Totals& a, const Totals& b) const { return {REDUCTIONS(COMBINE)}; }
};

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

// Evaluates packs first, first + spacing, ... below `count`, kUnroll loads at a time; gridDim.y blocks take turns.
template <class Locate, class Accumulate>
INLINE void sweep(const Operands& operands, Count first, Count spacing, Count count, Locate locate,
                  Accumulate accumulate) {
    for (first += blockIdx.y * spacing * kUnroll; first < count; first += gridDim.y * spacing * kUnroll) {
        Inputs<kWidth> inputs[kUnroll];
#pragma unroll
        for (int step = 0; step < kUnroll; ++step) {
            // Past the end the first pack is loaded again, which keeps the loads free of branches.
            const Count pack = first + step * spacing;
            inputs[step] = load_inputs(operands, locate(pack < count ? pack : first));
        }
#pragma unroll
        for (int step = 0; step < kUnroll; ++step) {
            const Count pack = first + step * spacing;
            if (pack < count) accumulate(evaluate(operands, inputs[step], locate(pack)));
        }
    }
}

// The reduced axes are innermost in memory: threadIdx.y picks a result and threadIdx.x runs along its elements.
INLINE void reduce_inner(const Operands& operands, const Reduction& reduction, Totals* partials) {
    const CombineTotals combine;
    const auto& reduced = reduction.reduced;
    const Count result = Count(blockIdx.x) * blockDim.y + threadIdx.y;
    Totals totals = empty_totals();
    if (result < reduction.kept.size) {
        const Offsets origin = reduction.kept.locate(result);
        // The elements before the row's first aligned pack, and after its last, are taken one by one.
        const Count head = minimum<Count>(-Count(origin.of[kLeadArray]) % kWidth, reduced.size);
        const Count packs = (reduced.size - head) / kWidth, loose = reduced.size - packs * kWidth;
        sweep(
            operands, threadIdx.x, blockDim.x, packs,
            [&](Count pack) {
                return place_along<kWidth>(reduced.locate(head + pack * kWidth, origin), reduced.strides[0]);
            },
            [&](const Results<kWidth>& results) {
                Totals of_pack = results.terms[0];
#pragma unroll
                for (int lane = 1; lane < kWidth; ++lane) of_pack = combine(of_pack, results.terms[lane]);
                totals = combine(totals, of_pack);
            });
#pragma unroll 1
        for (Count index = threadIdx.x; kWidth > 1 && blockIdx.y == 0 && index < loose; index += blockDim.x) {
            const Place<1> place{{reduced.locate(index < head ? index : index + packs * kWidth, origin)}};
            totals = combine(totals, evaluate(operands, load_inputs(operands, place), place).terms[0]);
        }
    }
    totals = combine_over_x(totals, combine);
    if (result < reduction.kept.size && threadIdx.x == 0) deliver(operands, reduction, partials, result, totals);
}

// A kept axis is innermost in memory: threadIdx.x picks kWidth results and threadIdx.y runs along their elements.
INLINE void reduce_outer(const Operands& operands, const Reduction& reduction, Totals* partials) {
    const CombineTotals combine;
    const Count result = (Count(blockIdx.x) * blockDim.x + threadIdx.x) * kWidth;
    Totals totals[kWidth];
#pragma unroll
    for (int lane = 0; lane < kWidth; ++lane) totals[lane] = empty_totals();
    if (result < reduction.kept.size) {
        const Offsets origin = reduction.kept.locate(result);
        sweep(
            operands, threadIdx.y, blockDim.y, reduction.reduced.size,
            [&](Count index) {
                return place_along<kWidth>(reduction.reduced.locate(index, origin), reduction.kept.strides[0]);
            },
            [&](const Results<kWidth>& results) {
#pragma unroll
                for (int lane = 0; lane < kWidth; ++lane) totals[lane] = combine(totals[lane], results.terms[lane]);
            });
    }
#pragma unroll
    for (int lane = 0; lane < kWidth; ++lane) {
        const Totals total = combine_over_y(totals[lane], combine);
        if (result < reduction.kept.size && threadIdx.y == 0) deliver(operands, reduction, partials, result + lane, total);
    }
}

INLINE void merge_partials(const Operands& operands, const Reduction& reduction, Totals* partials, Count parts) {
    const CombineTotals combine;
    const Count result = Count(blockIdx.x) * blockDim.x + threadIdx.x, results = reduction.kept.size;
    Totals totals = empty_totals();
    if (result < results) {
#pragma unroll 4
        for (Count part = threadIdx.y; part < parts; part += blockDim.y) {
            totals = combine(totals, partials[part * results + result]);
        }
    }
    totals = combine_over_y(totals, combine);
    if (result < results && threadIdx.y == 0) deliver(operands, reduction, partials, result, totals);
}

// Both passes are one function so that they cost one compile. `parts_to_merge` is 0 in the first.
extern "C" __global__ void __launch_bounds__(kThreads)
dlbridge_reduce(PARAMETERS Totals* partials, Reduction reduction, Count parts_to_merge) {
    const Operands operands{ARGUMENTS};
    if (parts_to_merge) merge_partials(operands, reduction, partials, parts_to_merge);
    else if constexpr (kInner) reduce_inner(operands, reduction, partials);
    else reduce_outer(operands, reduction, partials);
}
