// Reducers: `term` makes a Term of one element, which `absorb` adds to a State. `combine` is associative and
// commutative, `identity` is its neutral element, and `finish` gives the result.

template <class T> struct OfOneValue {
    using State = T;
    using Term = T;
    static INLINE T term(T x) { return x; }
    static INLINE T finish(T total, Count) { return total; }
};

template <class T> struct Sum : OfOneValue<T> {
    static INLINE T identity() { return T(0); }
    static INLINE T combine(T a, T b) { return T(wrapping(a) + wrapping(b)); }
};

template <class T> struct Mean : Sum<T> {
    static INLINE T finish(T total, Count count) { return total / T(count); }
};

template <class T> struct Product : OfOneValue<T> {
    static INLINE T identity() { return T(1); }
    static INLINE T combine(T a, T b) { return T(wrapping(a) * wrapping(b)); }
};

template <class T> struct Max : OfOneValue<T> {
    static INLINE T identity() { return lowest<T>(); }
    static INLINE T combine(T a, T b) { return maximum(a, b); }
};

template <class T> struct Min : OfOneValue<T> {
    static INLINE T identity() { return highest<T>(); }
    static INLINE T combine(T a, T b) { return minimum(a, b); }
};

// NaN beats every number, and the earlier position wins a tie.
template <class T, bool Largest> struct ArgExtreme {
    struct State {
        T value;
        Index position;
    };
    using Term = State;
    static INLINE State term(T x, int64 position) { return {x, Index(position)}; }
    static INLINE State identity() { return {Largest ? lowest<T>() : highest<T>(), highest<Index>()}; }
    static INLINE bool matches(T a, T b) { return (Largest ? a >= b : a <= b) | (a != a); }
    static INLINE State combine(State a, State b) {
        const bool keep =
            matches(a.value, b.value) & (!matches(b.value, a.value) | (a.position < b.position));
        return {keep ? a.value : b.value, keep ? a.position : b.position};
    }
    static INLINE int64 finish(State best, Count) { return best.position; }
};

template <class T> using ArgMax = ArgExtreme<T, true>;
template <class T> using ArgMin = ArgExtreme<T, false>;

// Adds term(0) to term(Width - 1), neighbors along the reduced axes, where a Term is a State.
template <int Width, class Reducer, class State, class Terms>
INLINE State absorb(Reducer, State total, Terms term) {
    State of_pack = term(0);
#pragma unroll
    for (int lane = 1; lane < Width; ++lane) of_pack = Reducer::combine(of_pack, term(lane));
    return Reducer::combine(total, of_pack);
}

// log(sum(exp(logits))) minus the labelled logit, in one pass. The label is compared, never used as an index,
// and one that matches no class leaves NaN. The peak starts finite, so a masked (-infinity) logit adds 0.
template <class T> struct CrossEntropy {
    struct State {
        T peak, scaled_sum, labelled;
    };
    struct Term {
        T logit;
        uint64 to_label;
    };
    static INLINE Term term(T x, int64 label, int64 position) { return {x, uint64(label) - position}; }
    static INLINE State identity() { return {lowest_finite<T>(), 0, not_a_number<T>()}; }
    static INLINE State combine(State a, State b) {
        const T scale = quick_exp(-fabs(a.peak - b.peak));
        const T sum =
            a.peak > b.peak ? a.scaled_sum + b.scaled_sum * scale : a.scaled_sum * scale + b.scaled_sum;
        return {fmax(a.peak, b.peak), sum, fmax(a.labelled, b.labelled)};
    }
    static INLINE T finish(State total, Count) {
        // An infinite logit gives NaN, as in softmax.
        return isinf(total.peak) ? not_a_number<T>() : total.peak - total.labelled + log(total.scaled_sum);
    }
};

// A pack needs one test for the label, and one rescaling of the sum.
template <int Width, class T, class State, class Terms>
INLINE State absorb(CrossEntropy<T>, State total, Terms term) {
    if (term(0).to_label < Width) {
#pragma unroll
        for (int lane = 0; lane < Width; ++lane) {
            // With ==, the compiler would index the pack, and so move it out of registers.
            if (uint32(term(0).to_label) >= lane) total.labelled = term(lane).logit;
        }
    }
    if constexpr (Width == 1) {
        return CrossEntropy<T>::combine(total, {term(0).logit, 1, total.labelled});
    } else {
        T peak = total.peak, sum = 0;
#pragma unroll
        for (int lane = 0; lane < Width; ++lane) peak = fmax(peak, term(lane).logit);
#pragma unroll
        for (int lane = 0; lane < Width; ++lane) sum += quick_exp(term(lane).logit - peak);
        return {peak, total.scaled_sum * quick_exp(total.peak - peak) + sum, total.labelled};
    }
}
