// softmax and log_softmax. The threads that share a row keep its first kHeld packs each in registers, so most
// rows are read once; the rest of a longer row is read twice. Array 0 is the input and array 1 the result.

struct Rows {
    Axes<kRank> kept;
    Count length;
    Offsets strides;
};

struct Values { Real lanes[kWidth]; };

// A row as aligned packs. The first and last may stick out of it; those lanes read as -infinity.
struct Row {
    const Source* source;
    Result* result;
    Offsets origin, strides;
    Count length, skipped;

    INLINE Count start(Count pack) const { return pack * kWidth - skipped; }  // wraps around before the row
    INLINE bool holds(Count pack) const { return start(pack) < length && start(pack) + kWidth <= length; }
    INLINE Place<kWidth> place(Count pack) const {
        return place_along<kWidth>(origin.moved(strides, start(pack)), strides);
    }

    INLINE Pack<Source, kWidth> load(Count pack) const {
        if (holds(pack)) return load_pack<0, kVector>(source, place(pack));
        Pack<Source, kWidth> loaded;
#pragma unroll
        for (int lane = 0; lane < kWidth; ++lane) {
            const bool inside = kWidth > 1 && start(pack) + lane < length;
            loaded.lanes[lane] = inside ? source[place(pack).lanes[0].of[0] + lane] : convert<Source>(lowest<Real>());
        }
        return loaded;
    }

    template <class Finish> INLINE void store(Count pack, const Values& values, Finish finish) const {
        Pack<Result, kWidth> stored;
#pragma unroll
        for (int lane = 0; lane < kWidth; ++lane) stored.lanes[lane] = convert<Result>(finish(values.lanes[lane]));
        if (holds(pack)) return store_pack<1, kVector>(result, place(pack), stored);
#pragma unroll
        for (int lane = 0; lane < kWidth; ++lane) {
            if (kWidth > 1 && start(pack) + lane < length) result[place(pack).lanes[0].of[1] + lane] = stored.lanes[lane];
        }
    }
};

INLINE Values decode(const Pack<Source, kWidth>& pack) {
    Values values;
#pragma unroll
    for (int lane = 0; lane < kWidth; ++lane) values.lanes[lane] = convert<Real>(pack.lanes[lane]);
    return values;
}

INLINE Real raise_peak(Real peak, const Values& values) {
#pragma unroll
    for (int lane = 0; lane < kWidth; ++lane) peak = fmax(peak, values.lanes[lane]);
    return peak;
}

// Returns the sum of exp(x - peak), and leaves in `values` what the result is made from.
INLINE Real exponentiate(Values& values, Real peak) {
    Real sum = 0;
#pragma unroll
    for (int lane = 0; lane < kWidth; ++lane) {
        const Real shifted = values.lanes[lane] - peak, term = exp(shifted);
        values.lanes[lane] = kLogarithm ? shifted : term;
        sum += term;
    }
    return sum;
}

template <class Combine> INLINE Real combine_over_row(Real value, Combine combine) {
    if constexpr (kInner) return combine_over_x(value, combine);
    else return combine_over_y(value, combine);
}

extern "C" __global__ void __launch_bounds__(kThreads) dlbridge_softmax(const Source* source, Result* result, Rows rows) {
    const Count member = kInner ? threadIdx.x : threadIdx.y, members = kInner ? blockDim.x : blockDim.y;
    const Count index = kInner ? Count(blockIdx.x) * blockDim.y + threadIdx.y : Count(blockIdx.x) * blockDim.x + threadIdx.x;
    const Offsets origin = rows.kept.locate(index);
    // Threads past the last row get an empty one, as they must still reach the barriers.
    const Row row{source, result, origin, rows.strides, index < rows.kept.size ? rows.length : 0, Count(origin.of[0]) % kWidth};
    const Count packs = (row.skipped + row.length + kWidth - 1) / kWidth;

    Pack<Source, kWidth> loaded[kHeld];
#pragma unroll
    for (int step = 0; step < kHeld; ++step) loaded[step] = row.load(member + step * members);

    // Starting from a finite peak keeps a masked (-infinity) element from making NaN.
    Real rest_peak = lowest_finite<Real>(), sum = 0;
    if constexpr (kLongRows) {
#pragma unroll 2
        for (Count pack = member + kHeld * members; pack < packs; pack += members) {
            Values values = decode(row.load(pack));
            const Real raised = raise_peak(rest_peak, values);
            sum = sum * exp(rest_peak - raised) + exponentiate(values, raised);
            rest_peak = raised;
        }
    }

    Values held[kHeld];
    Real peak = rest_peak;
#pragma unroll
    for (int step = 0; step < kHeld; ++step) peak = raise_peak(peak, held[step] = decode(loaded[step]));
    peak = combine_over_row(peak, [](Real a, Real b) { return fmax(a, b); });
    if constexpr (kLongRows) sum *= exp(rest_peak - peak);
#pragma unroll
    for (int step = 0; step < kHeld; ++step) sum += exponentiate(held[step], peak);
    sum = combine_over_row(sum, [](Real a, Real b) { return a + b; });

    const Real normalizer = kLogarithm ? log(sum) : 1 / sum;
    const auto finish = [=](Real value) { return kLogarithm ? value - normalizer : value * normalizer; };
#pragma unroll
    for (int step = 0; step < kHeld; ++step) row.store(member + step * members, held[step], finish);
    if constexpr (kLongRows) {
#pragma unroll 2
        for (Count pack = member + kHeld * members; pack < packs; pack += members) {
            Values values = decode(row.load(pack));
            exponentiate(values, peak);
            row.store(pack, values, finish);
        }
    }
}
