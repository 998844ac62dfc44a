// Complex numbers, with the special cases of C99's annex G, which are also the array API's.

template <class T> struct Complex {
    T re, im;
    Complex() = default;
    INLINE Complex(T re, T im) : re(re), im(im) {}
    template <class Real> INLINE explicit Complex(Real re) : re(T(re)), im(0) {}
    template <class Other> INLINE explicit Complex(Complex<Other> z) : re(T(z.re)), im(T(z.im)) {}
    INLINE explicit operator bool() const { return re != 0 || im != 0; }
};

using complex64 = Complex<float32>;
using complex128 = Complex<float64>;

template <class T> INLINE bool operator==(Complex<T> a, Complex<T> b) { return a.re == b.re && a.im == b.im; }
template <class T> INLINE bool operator!=(Complex<T> a, Complex<T> b) { return !(a == b); }
template <class T> INLINE Complex<T> operator-(Complex<T> z) { return {-z.re, -z.im}; }
template <class T> INLINE Complex<T> operator+(Complex<T> a, Complex<T> b) {
    return {a.re + b.re, a.im + b.im};
}
template <class T> INLINE Complex<T> operator-(Complex<T> a, Complex<T> b) {
    return {a.re - b.re, a.im - b.im};
}

template <class T> INLINE Complex<T> operator*(Complex<T> a, Complex<T> b) {
    return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

// Smith's method, which does not overflow on the squared magnitude.
template <class T> INLINE Complex<T> operator/(Complex<T> a, Complex<T> b) {
    if (!b) return {a.re / fabs(b.re), a.im / fabs(b.re)};
    if (fabs(b.re) < fabs(b.im)) {
        a = {a.im, -a.re};
        b = {b.im, -b.re};
    }
    const T ratio = b.im / b.re, scale = b.re + b.im * ratio;
    return {(a.re + a.im * ratio) / scale, (a.im - a.re * ratio) / scale};
}

template <class T> INLINE T magnitude(Complex<T> z) { return hypot(z.re, z.im); }
template <class T> INLINE Complex<T> conjugate(Complex<T> z) { return {z.re, -z.im}; }
template <class T> INLINE Complex<T> rint(Complex<T> z) { return {rint(z.re), rint(z.im)}; }

template <class T> INLINE Complex<T> sign(Complex<T> z) {
    if (isinf(z.re) && isinf(z.im)) return {not_a_number<T>(), not_a_number<T>()};
    if (isinf(z.re)) return {sign(z.re), 0};
    if (isinf(z.im)) return {0, sign(z.im)};
    const T size = magnitude(z);
    return size == 0 ? Complex<T>(0) : Complex<T>(z.re / size, z.im / size);
}

// The transcendental functions are written once, in double precision.

constexpr float64 kHalfPi = 1.5707963267948966, kLogOfTwo = 0.6931471805599453, kLogOfTen = 2.302585092994046;

INLINE complex128 swapped(complex128 z) { return {z.im, z.re}; }
INLINE bool too_large_to_square(complex128 z) { return fabs(z.re) > 1e150 || fabs(z.im) > 1e150; }

__device__ inline complex128 sqrt(complex128 z) {
    if (isinf(z.im)) return {fabs(z.im), z.im};
    if (!z) return {0, z.im};
    const float64 root_scale = too_large_to_square(z) ? 0.5 : magnitude(z) < 1e-300 ? 0x1p54 : 1;
    const float64 x = z.re * root_scale * root_scale, y = z.im * root_scale * root_scale;
    const float64 larger = sqrt((fabs(x) + hypot(x, y)) / 2) / root_scale, smaller = z.im / (2 * larger);
    return z.re >= 0 ? complex128(larger, smaller) : complex128(fabs(smaller), copysign(larger, z.im));
}

__device__ inline complex128 exp(complex128 z) {
    if (z.im == 0) return {exp(z.re), z.im};
    if (isinf(z.re) && !isfinite(z.im)) return z.re < 0 ? complex128(0) : complex128(z.re, z.im - z.im);
    const float64 root = exp(z.re / 2);  // exp(re) alone may overflow where the product does not
    return {root * cos(z.im) * root, root * sin(z.im) * root};
}

__device__ inline complex128 expm1(complex128 z) {
    if (!(fabs(z.re) < 1)) return exp(z) - complex128(1);
    const float64 half_sine = sin(z.im / 2);
    return {expm1(z.re) * cos(z.im) - 2 * half_sine * half_sine, exp(z.re) * sin(z.im)};
}

__device__ inline complex128 log(complex128 z) {
    const float64 angle = atan2(z.im, z.re), size = magnitude(z);
    if (too_large_to_square(z)) return {log(hypot(z.re / 2, z.im / 2)) + kLogOfTwo, angle};
    if (size > 0.7 && size < 1.4) return {log1p((z.re - 1) * (z.re + 1) + z.im * z.im) / 2, angle};
    return {log(size), angle};
}

__device__ inline complex128 log1p(complex128 z) {
    if (!(magnitude(z) < 0.5)) return log(complex128(1 + z.re, z.im));
    return {log1p(z.re * (2 + z.re) + z.im * z.im) / 2, atan2(z.im, 1 + z.re)};
}

INLINE complex128 divided(complex128 z, float64 divisor) { return {z.re / divisor, z.im / divisor}; }
INLINE complex128 log2(complex128 z) { return divided(log(z), kLogOfTwo); }
INLINE complex128 log10(complex128 z) { return divided(log(z), kLogOfTen); }

__device__ inline complex128 sinh(complex128 z) {
    if (z.im == 0) return {sinh(z.re), z.im};
    if (!isfinite(z.im) && (z.re == 0 || isinf(z.re))) return {fabs(z.re), z.im - z.im};
    return {sinh(z.re) * cos(z.im), cosh(z.re) * sin(z.im)};
}

__device__ inline complex128 cosh(complex128 z) {
    if (z.im == 0) return {cosh(z.re), z.im * copysign(1.0, z.re)};
    if (!isfinite(z.im) && z.re == 0) return {z.im - z.im, 0};
    if (!isfinite(z.im) && isinf(z.re)) return {fabs(z.re), z.im - z.im};
    return {cosh(z.re) * cos(z.im), sinh(z.re) * sin(z.im)};
}

// This and the inverse functions follow Kahan, "Branch Cuts for Complex Elementary Functions".
__device__ inline complex128 tanh(complex128 z) {
    if (z.im == 0) return {tanh(z.re), z.im};
    if (z.re == 0) return {z.re, tan(z.im)};
    if (isinf(z.re)) return {sign(z.re), copysign(0.0, z.im)};
    const float64 tangent = tan(z.im), secant_squared = 1 + tangent * tangent;
    if (fabs(z.re) > 22 && isfinite(z.im))
        return {sign(z.re), 4 * tangent / secant_squared * exp(-2 * fabs(z.re))};
    const float64 sine = sinh(z.re);
    return divided({secant_squared * cosh(z.re) * sine, tangent}, 1 + secant_squared * sine * sine);
}

__device__ inline complex128 asin(complex128 z) {
    if (too_large_to_square(z)) return {atan2(z.re, fabs(z.im)), copysign(log(z).re + kLogOfTwo, z.im)};
    if (z.re == 0) return {z.re, asinh(z.im)};
    const complex128 a = sqrt(complex128(1 - z.re, -z.im)), b = sqrt(complex128(1 + z.re, z.im));
    return {atan2(z.re, a.re * b.re - a.im * b.im), asinh(a.re * b.im - a.im * b.re)};
}

__device__ inline complex128 acosh(complex128 z) {
    if (too_large_to_square(z)) return {log(z).re + kLogOfTwo, atan2(z.im, z.re)};
    if (z.re == 0) return {asinh(fabs(z.im)), copysign(kHalfPi, z.im)};
    const complex128 a = sqrt(complex128(z.re - 1, z.im)), b = sqrt(complex128(z.re + 1, z.im));
    return {asinh(a.re * b.re + a.im * b.im), 2 * atan2(a.im, b.re)};
}

__device__ inline complex128 atanh(complex128 z) {
    const float64 x = fabs(z.re), y = z.im;
    if (too_large_to_square(z)) {
        const float64 size = magnitude(z);
        return {copysign(isinf(size) ? 0 : x / size / size, z.re), y != y ? y : copysign(kHalfPi, y)};
    }
    if (x == 0) return {z.re, atan(y)};
    const float64 re = x == 1 && fabs(y) < 1 ? (log(hypot(2.0, y)) - log(fabs(y))) / 2
                                             : log1p(4 * x / ((1 - x) * (1 - x) + y * y)) / 4;
    return {copysign(re, z.re), atan2(2 * y, (1 - x) * (1 + x) - y * y) / 2};
}

INLINE complex128 sin(complex128 z) { return swapped(sinh(swapped(z))); }
INLINE complex128 cos(complex128 z) { return cosh(complex128(-z.im, z.re)); }
INLINE complex128 tan(complex128 z) { return swapped(tanh(swapped(z))); }
INLINE complex128 asinh(complex128 z) { return swapped(asin(swapped(z))); }
INLINE complex128 atan(complex128 z) { return swapped(atanh(swapped(z))); }

INLINE complex128 acos(complex128 z) {
    const complex128 w = acosh(z);
    return {fabs(w.im), -copysign(w.re, z.im)};
}

__device__ inline complex128 power(complex128 base, complex128 exponent) {
    if (!exponent) return complex128(1);
    if (!base) {
        return exponent.re > 0 ? complex128(0) : complex128(not_a_number<float64>(), not_a_number<float64>());
    }
    if (exponent.im != 0 || exponent.re != rint(exponent.re) || fabs(exponent.re) >= 100) {
        return exp(exponent * log(base));
    }
    // Small whole powers are exact by multiplication.
    complex128 result = base;
    for (int rest = int(fabs(exponent.re)) - 1; rest; rest >>= 1, base = base * base) {
        if (rest & 1) result = result * base;
    }
    return exponent.re < 0 ? complex128(1) / result : result;
}

INLINE complex64 power(complex64 a, complex64 b) { return complex64(power(complex128(a), complex128(b))); }

#define THROUGH_DOUBLE(name) \
    INLINE complex64 name(complex64 z) { return complex64(name(complex128(z))); }
THROUGH_DOUBLE(sqrt) THROUGH_DOUBLE(exp) THROUGH_DOUBLE(expm1)
THROUGH_DOUBLE(log) THROUGH_DOUBLE(log1p) THROUGH_DOUBLE(log2) THROUGH_DOUBLE(log10)
THROUGH_DOUBLE(sin) THROUGH_DOUBLE(cos) THROUGH_DOUBLE(tan)
THROUGH_DOUBLE(sinh) THROUGH_DOUBLE(cosh) THROUGH_DOUBLE(tanh)
THROUGH_DOUBLE(asin) THROUGH_DOUBLE(acos) THROUGH_DOUBLE(atan)
THROUGH_DOUBLE(asinh) THROUGH_DOUBLE(acosh) THROUGH_DOUBLE(atanh)
