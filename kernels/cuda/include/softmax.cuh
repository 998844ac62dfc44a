// softmax and log_softmax. The threads that share a row take it in rounds of kHeld packs each. The first
// round stays in registers, so most rows are read once. Array 0 is the input and array 1 the result.
// With kSplit, gridDim.y blocks each take a part of the row: one launch leaves their peaks and sums, and a
// second merges those and writes the result.

struct Rows {
    Axes<kRank> kept;
    Count length, part_length;
    Offsets strides;
};

// A pack lies along one row if rows are innermost in memory, and otherwise across kWidth of them.
constexpr int kAlong = kInner ? kWidth : 1, kAcross = kWidth / kAlong;
using PerRow = Pack<Real, kAcross>;

template <class Function> INLINE PerRow per_row(Function function) {
    PerRow values;
#pragma unroll
    for (int row = 0; row < kAcross; ++row) values.lanes[row] = function(row);
    return values;
}

INLINE Real exponential(Real x) { return kLogarithm || sizeof(Result) < 4 ? quick_exp(x) : exp(x); }

template <int Width> struct Values {
    Real lanes[Width];

    INLINE void decode(const Pack<Source, Width>& pack) {
#pragma unroll
        for (int lane = 0; lane < Width; ++lane) lanes[lane] = convert<Real>(pack.lanes[lane]);
    }

    INLINE void raise(PerRow& peak) const {
#pragma unroll
        for (int lane = 0; lane < Width; ++lane) {
            peak.lanes[lane % kAcross] = fmax(peak.lanes[lane % kAcross], lanes[lane]);
        }
    }

    // Adds exp(x - peak) to the sum, and keeps what `normalized` needs.
    INLINE void exponentiate(const PerRow& peak, PerRow& sum) {
#pragma unroll
        for (int lane = 0; lane < Width; ++lane) {
            const Real shifted = lanes[lane] - peak.lanes[lane % kAcross], term = exponential(shifted);
            lanes[lane] = kLogarithm ? shifted : term;
            sum.lanes[lane % kAcross] += term;
        }
    }

    INLINE Pack<Result, Width> normalized(const PerRow& normalizer) const {
        Pack<Result, Width> pack;
#pragma unroll
        for (int lane = 0; lane < Width; ++lane) {
            const Real by = normalizer.lanes[lane % kAcross];
            pack.lanes[lane] = convert<Result>(kLogarithm ? lanes[lane] - by : lanes[lane] * by);
        }
        return pack;
    }
};

// One thread's share of a round: packs first, first + members, ...
struct Round {
    Offsets origin, strides;
    Cut<kAlong> cut;
    Count first, members;
    Values<kWidth> held[kHeld];

    template <class Use> INLINE void for_each(Use use) const {
#pragma unroll
        for (int step = 0; step < kHeld; ++step) {
            if (first + step * members < cut.packs) use(step);
        }
    }

    // Vector access needs only the first lane's place.
    INLINE Place<kWidth> place(int step) const {
        return {{origin.moved(strides, cut.start(first + step * members))}};
    }

    INLINE void load(const Source* source) {
        Pack<Source, kWidth> loaded[kHeld] = {};
        for_each([&](int step) { loaded[step] = load_pack<0, kVector>(source, place(step)); });
#pragma unroll
        for (int step = 0; step < kHeld; ++step) held[step].decode(loaded[step]);
    }

    INLINE PerRow raised(PerRow peak) const {
        for_each([&](int step) { held[step].raise(peak); });
        return peak;
    }

    INLINE PerRow exponentiate(const PerRow& peak) {
        PerRow sum{};
        for_each([&](int step) { held[step].exponentiate(peak, sum); });
        return sum;
    }

    INLINE void store(Result* result, const PerRow& normalizer) const {
        for_each([&](int step) {
            store_pack<1, kVector>(result, place(step), held[step].normalized(normalizer));
        });
    }
};

// The sum of exp(x - peak) over the rounds so far.
struct Running {
    PerRow peak, sum;

    INLINE void raise(const PerRow& raised, const PerRow& added) {
        sum = per_row([&](int row) {
            const Real before = sum.lanes[row] * exponential(peak.lanes[row] - raised.lanes[row]);
            return kLongRows ? before + added.lanes[row] : added.lanes[row];
        });
        peak = raised;
    }
};

template <class Combine> INLINE PerRow combine_over_row(PerRow values, PerRow identity, Combine combine) {
    const auto combine_each = [=](PerRow a, PerRow b) {
        return per_row([&](int row) { return combine(a.lanes[row], b.lanes[row]); });
    };
    if constexpr (kInner) return combine_over_x(values, identity, combine_each);
    else return combine_over_y(values, combine_each);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    dlbridge_softmax(const Source* source, Result* result, Rows rows, Running* partials, Count writing) {
    const Count member = kInner ? threadIdx.x : threadIdx.y, members = kInner ? blockDim.x : blockDim.y;
    const Count row = kInner ? Count(blockIdx.x) * blockDim.y + threadIdx.y
                             : (Count(blockIdx.x) * blockDim.x + threadIdx.x) * kAcross;
    // The second launch starts where the first ended, with what is still in the cache.
    const Count part = !kSplit ? 0 : writing ? gridDim.y - 1 - blockIdx.y : blockIdx.y;
    const Count skipped = part * rows.part_length, length = minimum(rows.length - skipped, rows.part_length);
    const Offsets origin = rows.kept.locate(row).moved(rows.strides, skipped);
    // Threads past the last row get an empty one, as they must still reach the barriers.
    const Cut<kAlong> cut(origin.of[0], row < rows.kept.size ? length : 0);
    const Count spacing = kHeld * members;
    Round round{origin, rows.strides, cut, member, members};

    // The planner gives a row at least as many threads as it has loose elements.
    const Place<1> loose_place{{origin.moved(rows.strides, cut.loose_position(member))}};
    Pack<Source, 1> loose_pack{};
    if (member < cut.loose) loose_pack = load_pack<0, kVector>(source, loose_place);

    // Starting from a finite peak keeps a masked (-infinity) element from making NaN.
    const PerRow least = per_row([](int) { return lowest_finite<Real>(); });
    Running running{least, {}};
    const bool merging = kSplit && writing;
    const auto partial = [&](Count of) { return partials + (uint64(of) * rows.kept.size + row) / kAcross; };
    if (merging) {
        for (Count each = member; each < gridDim.y && row < rows.kept.size; each += members) {
            Running other = *partial(each);
            running.raise(
                per_row([&](int at) { return fmax(running.peak.lanes[at], other.peak.lanes[at]); }), {});
            other.raise(running.peak, running.sum);
            running = other;
        }
    } else if constexpr (kLongRows) {
        // Backward, so that the second reading starts with what is still in the cache.
        while (round.first + spacing < cut.packs) round.first += spacing;
#pragma unroll 1
        for (; round.first != member; round.first -= spacing) {
            round.load(source);
            const PerRow raised = round.raised(running.peak);
            running.raise(raised, round.exponentiate(raised));
        }
    }

    round.load(source);
    Values<1> loose;
    loose.decode(loose_pack);
    PerRow peak = round.raised(running.peak);
    if (member < cut.loose) loose.raise(peak);
    peak = combine_over_row(peak, least, [](Real a, Real b) { return fmax(a, b); });

    PerRow added = round.exponentiate(peak);
    if (member < cut.loose) loose.exponentiate(peak, added);
    running.raise(peak, merging ? PerRow{} : added);
    const PerRow sum = combine_over_row(running.sum, {}, [](Real a, Real b) { return a + b; });

    if (kSplit && !writing) {
        if (member == 0 && row < rows.kept.size) *partial(part) = {peak, sum};
        return;
    }

    const PerRow normalizer =
        per_row([&](int at) { return kLogarithm ? log(sum.lanes[at]) : 1 / sum.lanes[at]; });
    if (member < cut.loose) store_pack<1, kVector>(result, loose_place, loose.normalized(normalizer));
    round.store(result, normalizer);
#pragma unroll 1
    while (kLongRows && (round.first += spacing) < cut.packs) {
        round.load(source);
        round.exponentiate(peak);
        round.store(result, normalizer);
    }
}
