// Reducers: `term` makes a State of one element, `combine` is associative and commutative, `identity` is its
// neutral element, and `finish` gives the result. A State is at most as large as reduce_launch.py allows for.

template <class T> struct OfOneValue {
    using State = T;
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

// log(sum(exp(logits))) minus the labelled logit, in one pass. The label is compared, never used as an index,
// and one that matches no class leaves NaN.
template <class T> struct CrossEntropy {
    struct State {
        T peak, scaled_sum, labelled;
    };
    static INLINE State term(T x, int64 label, int64 position) {
        // x - x turns an infinite or NaN logit into a NaN loss, as softmax does.
        const T scaled = x == lowest<T>() ? 0 : 1 + (x - x);
        return {fmax(x, lowest_finite<T>()), scaled, label == position ? x : not_a_number<T>()};
    }
    static INLINE State identity() { return {lowest_finite<T>(), 0, not_a_number<T>()}; }
    static INLINE State combine(State a, State b) {
        const T scale = exp(-fabs(a.peak - b.peak));
        const T sum =
            a.peak > b.peak ? a.scaled_sum + b.scaled_sum * scale : a.scaled_sum * scale + b.scaled_sum;
        return {fmax(a.peak, b.peak), sum, fmax(a.labelled, b.labelled)};
    }
    static INLINE T finish(State total, Count) { return total.peak - total.labelled + log(total.scaled_sum); }
};
