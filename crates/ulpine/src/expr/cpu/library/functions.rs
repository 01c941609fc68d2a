// The functions that both float types share. The including module defines `F`, its integers and its constants.

const FRACTION_BITS: u32 = F::MANTISSA_DIGITS - 1;
/// Adding this leaves no room for a fraction, so the sum's low bits are the nearest integer.
const ROUNDER: F = (3u64 << (FRACTION_BITS - 1)) as F;
/// Up to here, `e^x` and its reciprocal are normal numbers.
const EXP_LIMIT: F = (F::MAX_EXP - 4) as F * LN_2;

/// `1 / first`, `1 / (first + step)` and so on, or the reciprocals of those numbers' factorials.
const fn series<const N: usize>(first: usize, step: usize, factorial: bool) -> [F; N] {
    let (mut terms, mut number, mut product) = ([0.0; N], 1, 1.0);
    while number <= first + (N - 1) * step {
        product = number as f64 * if factorial { product } else { 1.0 };
        if number >= first && (number - first).is_multiple_of(step) {
            terms[(number - first) / step] = (1.0 / product) as F;
        }
        number += 1;
    }
    terms
}

/// The lowest power comes first.
#[inline(always)]
fn polynomial<const N: usize>(x: F, terms: [F; N]) -> F {
    let mut sum = terms[N - 1];
    for index in (0..N - 1).rev() {
        sum = sum.mul_add(x, terms[index]);
    }
    sum
}

#[inline(always)]
fn only_if(covered: bool, value: F) -> F {
    choose(covered, value, F::NAN)
}

/// `e^x` as `(1 + excess) · 2^n`, with `n` in the low bits of a word.
#[inline(always)]
fn exponential(x: F) -> (F, Unsigned) {
    let rounded = x.mul_add(LOG2_E, ROUNDER);
    let whole = rounded - ROUNDER;
    let rest = whole.mul_add(-LN_2_REST, whole.mul_add(-LN_2, x));
    (polynomial(rest, const { series::<EXP_TERMS>(2, 1, true) }).mul_add(rest * rest, rest), rounded.to_bits())
}

#[inline(always)]
fn two_to(exponent: Unsigned) -> F {
    F::from_bits(exponent.wrapping_add(F::MAX_EXP as Unsigned - 1) << FRACTION_BITS)
}

#[inline(always)]
pub(super) fn exp(x: F) -> F {
    let (excess, exponent) = exponential(x.clamp(-1.25 * EXP_LIMIT, 1.25 * EXP_LIMIT));
    let half = exponent >> 1;
    (1.0 + excess) * two_to(half) * two_to(exponent - half)
}

#[inline(always)]
pub(super) fn expm1(x: F) -> F {
    let (excess, exponent) = exponential(x.clamp(-50.0, EXP_LIMIT));
    only_if(x < EXP_LIMIT, excess.mul_add(two_to(exponent), two_to(exponent) - 1.0).copysign(x))
}

#[inline(always)]
pub(super) fn sinh(x: F) -> F {
    let growth = expm1(x.abs());
    (0.5 * (growth + growth / (growth + 1.0))).copysign(x)
}

#[inline(always)]
pub(super) fn cosh(x: F) -> F {
    let power = exp(x.abs());
    only_if(x.abs() < EXP_LIMIT, 0.5 * (power + 1.0 / power))
}

/// `x` as `(1 + f) · 2^n`: `n`, and `f`, which is NaN unless `x` is positive and normal.
#[inline(always)]
#[allow(clippy::unnecessary_cast, reason = "more processors convert 32-bit integers in vectors")]
fn apart(x: F) -> (F, F) {
    let exponent = x.to_bits().wrapping_sub(FRAC_1_SQRT_2.to_bits()).cast_signed() >> FRACTION_BITS;
    let f = F::from_bits(x.to_bits().wrapping_sub((exponent << FRACTION_BITS).cast_unsigned())) - 1.0;
    (exponent as i32 as F, only_if((F::MIN_POSITIVE..F::INFINITY).contains(&x), f))
}

/// `2·atanh(s) / s - 2`. The logarithm of `1 + f` is `2·atanh(s)`, where `s` is `f / (2 + f)`.
#[inline(always)]
fn log_tail(s: F) -> F {
    2.0 * s * s * polynomial(s * s, const { series::<LOG_TERMS>(3, 2, false) })
}

/// `x` as a power of two's exponent, and the natural logarithm of the rest as a sum.
#[inline(always)]
fn logarithm(x: F) -> (F, [F; 2]) {
    let (exponent, f) = apart(x);
    // Starting from f itself keeps the rounding of s out of the leading term.
    let s = f / (2.0 + f);
    (exponent, [f, s * (log_tail(s) - f)])
}

/// The logarithm of `x`, plus a small `correction`.
#[inline(always)]
pub(super) fn log(x: F, correction: F) -> F {
    let (exponent, [f, rest]) = logarithm(x);
    exponent.mul_add(LN_2, f + exponent.mul_add(LN_2_REST, rest + correction))
}

/// In the base in which those of 2 and of e are as given.
#[inline(always)]
pub(super) fn log_in_base(x: F, of_two: F, of_e: F) -> F {
    let (exponent, [f, rest]) = logarithm(x);
    exponent.mul_add(of_two, f.mul_add(of_e, rest * of_e))
}

#[inline(always)]
pub(super) fn log1p(x: F) -> F {
    let sum = 1.0 + x;
    log(sum, (x - (sum - 1.0)) / sum).copysign(x)
}

/// The exponent magnifies the logarithm's error, so that is carried as a sum of two.
#[inline(always)]
pub(super) fn pow(x: F, y: F) -> F {
    let (exponent, f) = apart(x.abs());
    let (divisor, octaves) = (2.0 + f, exponent * LN_2);
    let s = f / divisor;
    let twice_lost = (-s).mul_add(f - (divisor - 2.0), (-s).mul_add(divisor, f)) * (1.0 - s);
    let tail = s.mul_add(log_tail(s), twice_lost.mul_add(s * s, twice_lost));
    let rough = s.mul_add(2.0, octaves);
    let rest = s.mul_add(2.0, octaves - rough) + exponent.mul_add(LN_2_REST, exponent.mul_add(LN_2, -octaves)) + tail;
    let (high, low) = (rough + rest, rest - ((rough + rest) - rough));
    let product = y * high;
    let (excess, whole) = exponential(product);
    let power = (1.0 + ((1.0 + excess).mul_add(y.mul_add(low, y.mul_add(high, -product)), excess))) * two_to(whole);
    let is_odd = (0.5 * y).trunc() != 0.5 * y;
    let is_covered = (product.abs() < EXP_LIMIT) & ((y * tail).abs() < 0.2) & ((x > 0.0) | (y.trunc() == y));
    only_if(is_covered, choose(is_odd, power.copysign(x), power))
}

/// The sine and the cosine.
#[inline(always)]
pub(super) fn circle(x: F) -> (F, F) {
    let rounded = x.mul_add(FRAC_2_PI, ROUNDER);
    let (quarters, back) = (rounded.to_bits(), ROUNDER - rounded);
    let rest = back.mul_add(QUARTER_TURN[2], back.mul_add(QUARTER_TURN[1], back.mul_add(QUARTER_TURN[0], x)));
    let z = only_if(x.abs() < CIRCLE_LIMIT, -rest * rest);
    let sine = (z * polynomial(z, const { series::<SINE_TERMS>(3, 2, true) })).mul_add(rest, rest);
    let cosine = z.mul_add(polynomial(z, const { series::<COSINE_TERMS>(2, 2, true) }), 1.0);
    let turned = |quarters: Unsigned| {
        F::from_bits(choose(quarters & 1 == 0, sine, cosine).to_bits() ^ (quarters & 2) << (Unsigned::BITS - 2))
    };
    (choose(x == 0.0, x, turned(quarters)), turned(quarters.wrapping_add(1)))
}

#[inline(always)]
pub(super) fn tan(x: F) -> F {
    let (sine, cosine) = circle(x);
    sine / cosine
}

#[inline(always)]
pub(super) fn atan2(y: F, x: F) -> F {
    let is_steep = y.abs() > x.abs();
    let (small, large) = (choose(is_steep, x, y).abs(), choose(is_steep, y, x).abs());
    // From a slope of a half on, measure from the diagonal. The difference is then exact.
    let is_wide = 2.0 * small > large;
    let slope = choose(is_wide, small - large, small) / choose(is_wide, small + large, large);
    let z = -slope * slope;
    let near = (z * polynomial(z, const { series::<ATAN_TERMS>(3, 2, false) })).mul_add(slope, slope);
    // The angle is some eighths of a turn, plus or minus that.
    let eighths = choose(is_wide, 1.0, choose(is_steep, 2.0, 0.0));
    let eighths: F = choose(x.is_sign_negative(), 4.0 - eighths, eighths);
    let near = choose(is_steep != x.is_sign_negative(), -near, near);
    let angle = eighths.mul_add(QUARTER_TURN[0] / 2.0, eighths.mul_add(QUARTER_TURN[1] / 2.0, near));
    only_if(large < F::MAX / 2.0, angle.copysign(y))
}

#[inline(always)]
pub(super) fn fmod(a: F, b: F) -> F {
    let quotient = (a.abs() / b.abs()).trunc();
    // Rounding may have carried the quotient up to the next whole number.
    let whole = choose((-quotient).mul_add(b.abs(), a.abs()) < 0.0, quotient - 1.0, quotient);
    only_if(quotient < ROUNDER / 4.0, (-whole).mul_add(b.abs(), a.abs()).copysign(a))
}
