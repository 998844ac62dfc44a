// Real and integer functions that C++ lacks or leaves undefined. Edge cases match the CPU back end.

// Signed overflow is undefined, so integer arithmetic is done on unsigned words.
template <class T> INLINE auto wrapping(T x) {
    if constexpr (!kInteger<T>) return x;
    else if constexpr (sizeof(T) == 8) return uint64(x);
    else return uint32(x);
}

template <class T> INLINE T magnitude(T x) {
    if constexpr (kFloat<T>) return fabs(x);
    else if constexpr (kSigned<T>) return x < 0 ? T(-wrapping(x)) : x;
    else return x;
}

template <class T> INLINE bool is_infinite(T x) { return kFloat<T> && magnitude(x) == highest<T>(); }
template <class T> INLINE bool is_finite(T x) { return !kFloat<T> || magnitude(x) < highest<T>(); }
template <class T> INLINE T sign(T x) { return x != x ? x : x > T(0) ? T(1) : x == T(0) ? T(0) : T(-1); }
template <class T> INLINE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> INLINE T minimum(T a, T b) { return a < b || a != a ? a : b; }

template <class T> INLINE T floor_remainder(T a, T b) {
    if constexpr (kFloat<T>) {
        const T rest = fmod(a, b);
        return rest == 0 ? copysign(T(0), b) : (rest < 0) != (b < 0) ? rest + b : rest;
    } else if constexpr (kSigned<T>) {
        const T rest = b == 0 || b == -1 ? 0 : a % b;
        return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
    } else {
        return b == 0 ? 0 : a % b;
    }
}

template <class T> INLINE T floor_divide(T a, T b) {
    if constexpr (kFloat<T>) {
        if (b == 0) return a / b;
        const T rest = fmod(a, b);
        const T quotient = (a - rest) / b - T(rest != 0 && (rest < 0) != (b < 0));
        if (quotient == 0) return copysign(T(0), a / b);
        const T whole = floor(quotient);
        return quotient - whole > T(0.5) ? whole + 1 : whole;
    } else if constexpr (kSigned<T>) {
        if (b == 0 || b == -1) return T(wrapping(a) * wrapping(b));
        return a / b - (a % b != 0 && (a < 0) != (b < 0));
    } else {
        return b == 0 ? 0 : a / b;
    }
}

template <class T> INLINE T power(T base, T exponent) {
    if constexpr (kFloat<T>) {
        return exponent == 2 ? base * base : pow(base, exponent);
    } else {
        if constexpr (kSigned<T>) {
            if (exponent < 0) return base != 1 && base != -1 ? 0 : exponent & 1 ? base : 1;
        }
        auto result = wrapping(T(1));
        for (auto factor = wrapping(base); exponent; exponent >>= 1, factor *= factor) {
            if (exponent & 1) result *= factor;
        }
        return T(result);
    }
}

template <class T> INLINE T shift_left(T x, T count) {
    return wrapping(count) < 8 * sizeof(T) ? T(wrapping(x) << count) : T(0);
}

template <class T> INLINE T shift_right(T x, T count) {
    return wrapping(count) < 8 * sizeof(T) ? T(x >> count) : T(kSigned<T> ? x >> (8 * sizeof(T) - 1) : 0);
}

// The error grows with |x|, which does not show in a half-precision result, or in a sum that includes exp(0).
INLINE float32 quick_exp(float32 x) { return __expf(x); }
INLINE float64 quick_exp(float64 x) { return exp(x); }

template <class T> INLINE T log_add_exp(T a, T b) {
    // Equal infinities must not be subtracted.
    return a == b ? a + T(0.6931471805599453) : maximum(a, b) + log1p(exp(-fabs(a - b)));
}

template <class T> INLINE T next_after(T from, T toward) {
    if constexpr (kFloat<T>) {
        return nextafter(from, toward);
    } else {
        const float32 a = convert<float32>(from), b = convert<float32>(toward);
        if (a != a || b != b) return convert<T>(a + b);
        if (a == b) return toward;
        const uint16 bits = reinterpret_bits<uint16>(from);
        return reinterpret_bits<T>(uint16(a == 0               ? (b < 0) << 15 | 1
                                          : (a < b) == (a > 0) ? bits + 1
                                                               : bits - 1));
    }
}

template <class T> INLINE T reciprocal(T x) { return T(1) / x; }
template <class T> INLINE T relu(T x) { return maximum(x, T(0)); }
// 1 + erf would cancel in the negative tail.
template <class T> INLINE T normal_cdf(T x) { return T(0.5) * erfc(x * T(-0.7071067811865476)); }
