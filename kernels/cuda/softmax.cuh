// softmax and log_softmax. The threads that share a row keep its first kHeld packs each in registers, so most
// rows are read once; the rest of a longer row is read twice. Array 0 is the input and array 1 the result.

struct Rows {
    Axes<kRank> kept;
    Count length;
    Offsets strides;
};

template <int Width> struct Values {
    Real lanes[Width];

    INLINE Real raise(Real peak) const {
#pragma unroll
        for (int lane = 0; lane < Width; ++lane) peak = fmax(peak, lanes[lane]);
        return peak;
    }

    // Returns the sum of exp(x - peak), and keeps what `normalized` needs.
    INLINE Real exponentiate(Real peak) {
        Real sum = 0;
#pragma unroll
        for (int lane = 0; lane < Width; ++lane) {
            const Real shifted = lanes[lane] - peak, term = exp(shifted);
            lanes[lane] = kLogarithm ? shifted : term;
            sum = lane ? sum + term : term;
        }
        return sum;
    }

    INLINE Pack<Result, Width> normalized(Real normalizer) const {
        Pack<Result, Width> pack;
#pragma unroll
        for (int lane = 0; lane < Width; ++lane) {
            pack.lanes[lane] =
                convert<Result>(kLogarithm ? lanes[lane] - normalizer : lanes[lane] * normalizer);
        }
        return pack;
    }
};

template <int Width> INLINE Values<Width> decode(const Pack<Source, Width>& pack) {
    Values<Width> values;
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) values.lanes[lane] = convert<Real>(pack.lanes[lane]);
    return values;
}

template <class Combine> INLINE Real combine_over_row(Real value, Real identity, Combine combine) {
    if constexpr (kInner) return combine_over_x(value, identity, combine);
    else return combine_over_y(value, combine);
}

// One thread's share of a row: packs member, member + members, ...
struct Share {
    Offsets origin, strides;
    Cut<kWidth> cut;
    Count member, members;

    INLINE Place<kWidth> place(Count pack) const {
        return place_along<kWidth>(origin.moved(strides, cut.start(pack)), strides);
    }

    template <class Use> INLINE void for_the_held(Use use) const {
#pragma unroll
        for (int step = 0; step < kHeld; ++step) {
            if (member + step * members < cut.packs) use(step, member + step * members);
        }
    }

    template <class Use> INLINE void for_the_rest(const Source* source, Use use) const {
        if constexpr (kLongRows) {
            for_each_pack<kRestUnroll>(
                member + kHeld * members, members, kRestUnroll * members, cut.packs,
                [&](Count pack) { return load_pack<0, kVector>(source, place(pack)); },
                [&](Count pack, const Pack<Source, kWidth>& loaded) { use(pack, decode(loaded)); });
        }
    }
};

extern "C" __global__ void __launch_bounds__(kThreads)
    dlbridge_softmax(const Source* source, Result* result, Rows rows) {
    const Count member = kInner ? threadIdx.x : threadIdx.y, members = kInner ? blockDim.x : blockDim.y;
    const Count row =
        Count(blockIdx.x) * (kInner ? blockDim.y : blockDim.x) + (kInner ? threadIdx.y : threadIdx.x);
    const Offsets origin = rows.kept.locate(row);
    // Threads past the last row get an empty one, as they must still reach the barriers.
    const Cut<kWidth> cut(origin.of[0], row < rows.kept.size ? rows.length : 0);
    const Share share{origin, rows.strides, cut, member, members};

    Pack<Source, kWidth> loaded[kHeld];
    share.for_the_held(
        [&](int step, Count pack) { loaded[step] = load_pack<0, kVector>(source, share.place(pack)); });
    // The planner gives a row at least as many threads as it has loose elements.
    const Place<1> loose_place{{origin.moved(rows.strides, cut.loose_position(member))}};
    Values<1> loose{{lowest<Real>()}};
    if (member < cut.loose) loose = decode(load_pack<0, kVector>(source, loose_place));

    // Starting from a finite peak keeps a masked (-infinity) element from making NaN.
    Real rest_peak = lowest_finite<Real>(), sum = 0;
    share.for_the_rest(source, [&](Count, Values<kWidth> values) {
        const Real raised = values.raise(rest_peak);
        sum = sum * exp(rest_peak - raised) + values.exponentiate(raised);
        rest_peak = raised;
    });

    Values<kWidth> held[kHeld];
    Real peak = loose.raise(rest_peak);
    share.for_the_held([&](int step, Count) { peak = (held[step] = decode(loaded[step])).raise(peak); });
    peak = combine_over_row(peak, lowest_finite<Real>(), [](Real a, Real b) { return fmax(a, b); });

    if constexpr (kLongRows) sum *= exp(rest_peak - peak);
    if (member < cut.loose) sum += loose.exponentiate(peak);
    share.for_the_held([&](int step, Count) { sum += held[step].exponentiate(peak); });
    sum = combine_over_row(sum, 0, [](Real a, Real b) { return a + b; });

    const Real normalizer = kLogarithm ? log(sum) : 1 / sum;
    if (member < cut.loose) store_pack<1, kVector>(result, loose_place, loose.normalized(normalizer));
    share.for_the_held([&](int step, Count pack) {
        store_pack<1, kVector>(result, share.place(pack), held[step].normalized(normalizer));
    });
    share.for_the_rest(source, [&](Count pack, Values<kWidth> values) {
        values.exponentiate(peak);
        store_pack<1, kVector>(result, share.place(pack), values.normalized(normalizer));
    });
}
