// Functions of one REAL with no branch and no call, so that a loop over them is vectorised. Polynomials are
// Chebyshev fits, and their highest coefficient comes first.

#include "real_type.h"

#define POLYNOMIAL(name, x) FOR_REAL(horner)(FOR_REAL(name), sizeof(FOR_REAL(name)) / sizeof(REAL), x)
INLINE REAL FOR_REAL(horner)(const REAL *coefficients, int count, REAL x) {
    REAL total = coefficients[0];
    UNROLLED for (int i = 1; i < count; i++) total = total * x + coefficients[i];
    return total;
}

// EXP is p in exp(r) = 1 + r + r² p(r), for |r| < ln(2) / 2.
// ERF is p in erf(x) = x p(x²), for |x| < 1.
// ERFC is p in erfc(z) = t p(6t - 1) exp(-z²), where t = 1 / (3 + z), until that underflows.
// ATAN is p in atan(t) = t + t³ p(t²), for |t| <= 1.
// LOG is p in 2 atanh(s) = 2s + s³ p(s²), for |s| < 0.172.
// SIN and COS are p in sin(r) = r + r³ p(r²) and cos(r) = 1 - r² / 2 + r⁴ p(r²), for |r| <= π / 4.
#if REAL_BITS == 32
static const REAL EXP_float32[] = {0.00139262681, 0.00836324667, 0.0416665541, 0.166665766, 0.5};
static const REAL ERF_float32[] = {
    7.87587506e-05, -0.000801686429, 0.00518908742, -0.026854212, 0.112835947, -0.376126267, 1.12837917};
static const REAL ERFC_float32[] = {
    0.000333150355, -0.000497142238, -0.00307963215, -0.00121720932, 0.0268374257, 0.119527078, 0.310466518,
    0.590228447, 0.883394464, 1.07400691};
static const REAL ATAN_float32[] = {
    -0.00238699732, 0.0135077714, -0.035871539, 0.0625016944, -0.0865688043, 0.110337641, -0.142785687,
    0.199997393, -0.333333317};
static const REAL LOG_float32[] = {
    0.295821589, 0.399887318, 0.666666852};
static const REAL SIN_float32[] = {
    -0.000195866053, 0.0083327423, -0.166666646};
static const REAL COS_float32[] = {
    2.45466538e-05, -0.00138882971, 0.0416666646};
#else
static const REAL EXP_float64[] = {
    2.0914772832248089e-09, 2.5105337244665209e-08, 2.7557273436570488e-07, 2.7557255110978891e-06,
    2.4801587325710759e-05, 0.00019841269875048905, 0.0013888888888883703, 0.0083333333333260699,
    0.041666666666666671, 0.16666666666666671, 0.5};
static const REAL ERF_float64[] = {
    -7.7958988270021425e-10, 1.3720064546777686e-08, -1.6208483801871705e-07, 1.6447424703317362e-06,
    -1.4924736907419661e-05, 0.00012055294904839707, -0.00085483259753896918, 0.0052239776071164225,
    -0.02686617064323777, 0.11283791670945006, -0.37612638903183543, 1.1283791670955126};
static const REAL ERFC_float64[] = {
    -1.6264297830467866e-09, 6.421561420477452e-09, 2.49104231279171e-09, -4.8920275880392766e-08,
    4.0140407142415913e-08, 2.3331470746830066e-07, -4.0257359975628768e-07, -9.9958129102797806e-07,
    2.7624151327076425e-06, 4.7498110895711439e-06, -1.7469531163649673e-05, -3.0398395857214974e-05,
    0.00010756125978404707, 0.00027677789851188682, -0.00054830966138827734, -0.0030340620078960485,
    -0.0012124166295302537, 0.026827234624938669, 0.11952776128737946, 0.31046726190055324, 0.59022835710410049,
    0.88339445316988374, 1.0740069070883398};
static const REAL ATAN_float64[] = {
    -1.1832505417555692e-05, 0.0001368724853148122, -0.00075184725269738216, 0.0026229778919060892,
    -0.006575683344151699, 0.012756172907694298, -0.020238706986393514, 0.027567942297344678,
    -0.033750132001619734, 0.038726402140426323, -0.04308119655330471, 0.04752086773576656,
    -0.052612657357094542, 0.058820749563712943, -0.066666364357776925, 0.076923053546786552,
    -0.090909089695574027, 0.11111111107234799, -0.14285714285648404, 0.19999999999999554, -0.33333333333333331};
static const REAL LOG_float64[] = {
    0.14619343453512615, 0.15331487235865734, 0.18182896183483085, 0.22222211037816589, 0.28571428626570206,
    0.39999999999898189, 0.66666666666666696};
static const REAL SIN_float64[] = {
    -7.5863895547052151e-13, 1.6058526388142101e-10, -2.5052106199361819e-08, 2.7557319219243677e-06,
    -0.00019841269841264941, 0.0083333333333333315, -0.16666666666666666};
static const REAL COS_float64[] = {
    -1.1382184214477529e-11, 2.0876140031390975e-09, -2.7557317241727759e-07, 2.4801587298707701e-05,
    -0.0013888888888887359, 0.041666666666666664};
#endif

// Adding this rounds to a whole number, which is then in the low bits.
#define ROUNDER BY_TYPE(0x1.8p23, 0x1.8p52)
#define LN2 K(0.6931471805599453)
// ln(2) in two parts, the first so short that its product with an exponent is exact.
#define LN2_HIGH BY_TYPE(0x1.62e4p-1, 0x1.62e42feep-1)
#define LN2_LOW BY_TYPE(1.4286068203094172e-06, 1.9082149292705877e-10)
#define EXP_UNDERFLOWS BY_TYPE(-104, -746)  // below this, exp(x) is 0

// exp(x) is (1 + result) * 2^power.
INLINE REAL FOR_REAL(split_exp)(REAL x, WORD *power) {
    const REAL shifted = x * K(1.4426950408889634) + ROUNDER, whole = shifted - ROUNDER;
    const REAL r = x - whole * LN2_HIGH - whole * LN2_LOW;
    *power = AS_WORD(shifted) - AS_WORD(ROUNDER);
    return r + r * r * POLYNOMIAL(EXP, r);
}

INLINE REAL FOR_REAL(two_to)(WORD power) { return AS_REAL((power + EXPONENT_BIAS) << FRACTION_BITS); }

INLINE REAL FOR_REAL(exp)(REAL x) {
    // Some processors are slow to underflow, and masks put -infinity here all the time.
    const REAL lowest = EXP_UNDERFLOWS, highest = BY_TYPE(89, 710);
    WORD power;
    const REAL near_one = 1 + FOR_REAL(split_exp)(x > highest ? highest : x, &power);
    const WORD half = power >> 1;  // in two factors, as 2^power itself may be out of range
    const REAL first = x < lowest ? 0 : near_one * FOR_REAL(two_to)(half);
    return x < lowest ? 0 : first * FOR_REAL(two_to)(power - half);
}

INLINE REAL FOR_REAL(expm1)(REAL x) {
    WORD power;
    const REAL part = FOR_REAL(split_exp)(x < -40 ? -40 : x, &power), half = FOR_REAL(two_to)(power - 1);
    const REAL far = x > BY_TYPE(88.8, 709.8) ? K(INFINITY) : 2 * (half * part + (half - K(0.5)));
    return x == 0 ? x : fabs(x) < K(0.34) ? part : far;
}

// These two are finite a little longer than exp(x) is.
#define HALF_E K(1.3591409142295225)

INLINE REAL FOR_REAL(sinh)(REAL x) {
    const REAL size = fabs(x), grown = FOR_REAL(expm1)(size > 80 ? size - 1 : size);
    return copysign(size > 80 ? grown * HALF_E : (grown + grown / (grown + 1)) / 2, x);
}

INLINE REAL FOR_REAL(cosh)(REAL x) {
    const REAL size = fabs(x), half = FOR_REAL(exp)(size > 80 ? size - 1 : size) * (size > 80 ? HALF_E : K(0.5));
    return half + K(0.25) / half;
}

INLINE REAL FOR_REAL(tanh)(REAL x) {
    const REAL grown = FOR_REAL(expm1)(fabs(x) > 20 ? 40 : 2 * fabs(x));
    return copysign(grown / (grown + 2), x);
}

// log(x) is result + power * ln(2), for a finite x above 0.
INLINE REAL FOR_REAL(split_log)(REAL x, REAL *power) {
    const int is_tiny = x < BY_TYPE(0x1p-126, 0x1p-1022);
    const WORD root_half = AS_WORD(K(0.7071067811865476));
    const WORD bits = AS_WORD(is_tiny ? x * K(0x1p54) : x) + (AS_WORD(K(1)) - root_half);
    const REAL f = AS_REAL((bits & (((WORD)1 << FRACTION_BITS) - 1)) + root_half) - 1, s = f / (2 + f);
    *power = AS_REAL(AS_WORD(ROUNDER) + (bits >> FRACTION_BITS)) - (ROUNDER + EXPONENT_BIAS) - (is_tiny ? K(54) : 0);
    return f - s * (f - s * s * POLYNOMIAL(LOG, s * s));
}

// A logarithm of any x, given what it is if x is finite and above 0.
INLINE REAL FOR_REAL(logarithm)(REAL x, REAL usual) {
    const REAL unusual = x == 0 ? K(-INFINITY) : x < 0 ? K(NAN) : x;
    return (x > 0) & (x < K(INFINITY)) ? usual : unusual;
}

// log(x) + small
INLINE REAL FOR_REAL(log_plus)(REAL x, REAL small) {
    REAL power;
    const REAL part = FOR_REAL(split_log)(x, &power);
    return FOR_REAL(logarithm)(x, power * LN2_HIGH + (part + (power * LN2_LOW + small)));
}

INLINE REAL FOR_REAL(log2)(REAL x) {
    REAL power;
    const REAL part = FOR_REAL(split_log)(x, &power);
    return FOR_REAL(logarithm)(x, power + part * K(1.4426950408889634));
}

// log10(2) is in two parts, as ln(2) is, so that a power of ten gives a whole number.
INLINE REAL FOR_REAL(log10)(REAL x) {
    const REAL high = BY_TYPE(0x1.344p-2, 0x1.34413508p-2), low = BY_TYPE(4.605038981195214e-06, 1.1451100898021838e-10);
    REAL power;
    const REAL part = FOR_REAL(split_log)(x, &power);
    return FOR_REAL(logarithm)(x, power * high + (part * K(0.4342944819032518) + power * low));
}

INLINE REAL FOR_REAL(log1p)(REAL x) {
    const REAL sum = 1 + x, usual = FOR_REAL(log_plus)(sum, (x - (sum - 1)) / sum);
    return sum == 1 ? x : usual;
}

// Beyond this, 1 is nothing beside x².
#define HUGE_ARGUMENT K(0x1p28)

INLINE REAL FOR_REAL(asinh)(REAL x) {
    const REAL size = fabs(x), near = size + size * size / (1 + sqrt(1 + size * size));
    const REAL part = FOR_REAL(log1p)(size > HUGE_ARGUMENT ? size - 1 : near);
    return copysign(part + (size > HUGE_ARGUMENT ? LN2 : 0), x);
}

INLINE REAL FOR_REAL(acosh)(REAL x) {
    const REAL above = x - 1, near = x < 1 ? K(NAN) : above + sqrt(above * (x + 1));
    return FOR_REAL(log1p)(x > HUGE_ARGUMENT ? above : near) + (x > HUGE_ARGUMENT ? LN2 : 0);
}

INLINE REAL FOR_REAL(atanh)(REAL x) { return copysign(FOR_REAL(log1p)(2 * fabs(x) / (1 - fabs(x))) / 2, x); }

INLINE REAL FOR_REAL(logaddexp)(REAL a, REAL b) {
    const REAL ratio = FOR_REAL(exp)(-fabs(a - b)), sum = 1 + ratio;
    REAL power;
    const REAL part = FOR_REAL(split_log)(sum, &power) + (ratio - (sum - 1)) / sum;
    return a == b ? a + LN2 : (a > b ? a : b) + (power * LN2 + part);  // equal infinities have no difference
}

INLINE REAL FOR_REAL(atan2)(REAL y, REAL x) {
    const REAL rise = fabs(y), run = fabs(x), quarter_turn = K(1.5707963267948966);
    const REAL slope = (rise > run ? run : rise) / (rise > run ? rise : run);
    const REAL t = rise != run ? slope : rise == 0 ? 0 : 1, flat = t + t * (t * t * POLYNOMIAL(ATAN, t * t));
    const REAL acute = rise > run ? quarter_turn - flat : flat;
    return copysign(copysign(K(1), x) < 0 ? 2 * quarter_turn - acute : acute, y);
}

// Whether π / 2 in three parts is exact enough to reduce this angle.
INLINE int FOR_REAL(is_moderate)(REAL x) { return fabs(x) < BY_TYPE(1e4, 1e9); }

// sin(x + quarter_turns * π / 2), for a moderate x.
INLINE REAL FOR_REAL(sine)(REAL x, int quarter_turns) {
    const REAL shifted = x * K(0.6366197723675814) + ROUNDER, back = ROUNDER - shifted;
    REAL r = fma(back, BY_TYPE(0x1.921fb6p+0, 0x1.921fb54442d18p+0), x);
    r = fma(back, BY_TYPE(-0x1.777a5cp-25, 0x1.1a62633145c07p-54), r);
    r = fma(back, BY_TYPE(-0x1.ee59dap-50, -0x1.f1976b7ed8fbcp-110), r);
    const WORD quadrant = AS_WORD(shifted) + quarter_turns;
    const REAL square = r * r, sine = x == 0 ? x : r + r * (square * POLYNOMIAL(SIN, square));
    const REAL cosine = 1 + square * (square * POLYNOMIAL(COS, square) - K(0.5));
    return AS_REAL(AS_WORD(quadrant & 1 ? cosine : sine) ^ (quadrant & 2) << (REAL_BITS - 2));
}

INLINE REAL FOR_REAL(hypot)(REAL a, REAL b) {
    const REAL size = fabs(a) + fabs(b), large = BY_TYPE(0x1p50, 0x1p450);
    const REAL up = BY_TYPE(0x1p90, 0x1p600), down = BY_TYPE(0x1p-90, 0x1p-600);
    const REAL scale = size > large ? down : size < 1 / large ? up : 1, x = a * scale, y = b * scale;
    const REAL length = sqrt(x * x + y * y) * (size > large ? up : size < 1 / large ? down : 1);
    return (fabs(a) == K(INFINITY)) | (fabs(b) == K(INFINITY)) ? K(INFINITY) : length;
}

// For a quotient so small that whole numbers around it are exact. Then so is each step here.
INLINE int FOR_REAL(divides_exactly)(REAL a, REAL b) {
    return (fabs(a) < fabs(b) * (ROUNDER / 4)) & (fabs(b) < K(INFINITY));
}

INLINE REAL FOR_REAL(floor_divide)(REAL a, REAL b) {
    const REAL whole = floor(a / b), rest = fma(-whole, b, a);
    return (rest != 0) & ((rest < 0) != (b < 0)) ? whole - 1 : whole;  // the quotient was rounded up
}

INLINE REAL FOR_REAL(remainder)(REAL a, REAL b) { return copysign(fma(-FOR_REAL(floor_divide)(a, b), b, a), b); }

// exp(-x) for x >= 0, which cannot overflow and so takes fewer steps.
INLINE REAL FOR_REAL(decay)(REAL x) {
    WORD power;
    const REAL near_one = 1 + FOR_REAL(split_exp)(-x, &power);
    return (-x < EXP_UNDERFLOWS ? 0 : near_one * FOR_REAL(two_to)(power + 64)) * K(0x1p-64);
}

// For z >= 0. The caller may know its square more exactly.
INLINE REAL FOR_REAL(erfc)(REAL z, REAL square) {
    const REAL t = 1 / (3 + z);
    return t * POLYNOMIAL(ERFC, 6 * t - 1) * FOR_REAL(decay)(square);
}

INLINE REAL FOR_REAL(erf)(REAL x) {
    const REAL flat_from = BY_TYPE(4, 6), size = fabs(x) > flat_from ? flat_from : fabs(x);
    const REAL far = copysign(1 - FOR_REAL(erfc)(size, size * size), x);
    return size < 1 ? x * POLYNOMIAL(ERF, x * x) : far;
}

INLINE REAL FOR_REAL(normal_cdf)(REAL x) {
    const REAL tail = FOR_REAL(erfc)(fabs(x) * K(0.7071067811865476), x * x / 2) / 2;
    return x >= 0 ? 1 - tail : tail;
}

// An integer that is ordered as the floats are. A NaN lies beyond the infinity of its sign. It is its own inverse.
INLINE SIGNED_WORD FOR_REAL(rank)(WORD bits) {
    return bits ^ (WORD)((SIGNED_WORD)bits >> (REAL_BITS - 1)) >> 1;
}
