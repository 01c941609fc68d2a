//! The shared functions in float64, and those that only it has.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_PI_2, LN_2, LOG2_E};
use std::hint::select_unpredictable as choose;

type F = f64;
type Unsigned = u64;

/// What `LN_2` lacks of the true value.
const LN_2_REST: F = 2.319_046_813_846_299_6e-17;
/// π/2 as a sum.
const QUARTER_TURN: [F; 3] = [FRAC_PI_2, 6.123_233_995_736_766e-17, -1.497_384_904_859_169_8e-33];
/// Up to here, that sum is precise enough.
const CIRCLE_LIMIT: F = 1e9;
const EXP_TERMS: usize = 12;
const LOG_TERMS: usize = 10;
const SINE_TERMS: usize = 8;
const COSINE_TERMS: usize = 8;
const ATAN_TERMS: usize = 24;

include!("functions.rs");

#[inline(always)]
pub(super) fn tanh(x: f64) -> f64 {
    let growth = expm1(2.0 * x.abs().clamp(0.0, 20.0));
    (growth / (growth + 2.0)).copysign(x)
}

/// `sqrt(1 - x²)`.
#[inline(always)]
fn other_side(x: f64) -> f64 {
    (-x).mul_add(x, 1.0).sqrt()
}

#[inline(always)]
pub(super) fn asin(x: f64) -> f64 {
    atan2(x, other_side(x))
}

#[inline(always)]
pub(super) fn acos(x: f64) -> f64 {
    atan2(other_side(x), x)
}

/// `erfc` of a number that is not negative.
#[inline(always)]
fn upper_tail(a: f64) -> f64 {
    /// A Chebyshev fit of `(1 + 2a)·e^(a²)·erfc(a) - 1`, in powers of `(a - 4) / (a + 4)`.
    const FIT: [f64; 22] = [
        0.23299511862555256,
        -0.13962111684056264,
        0.015379652102606434,
        0.06809705425471074,
        -0.10103906603559304,
        0.09373283499772478,
        -0.0663303658271374,
        0.03716751554600587,
        -0.01619773389628393,
        0.005031969925454691,
        -0.0007577743135517262,
        -0.00019925657847632148,
        0.00015062573837285406,
        -2.4398917153665706e-05,
        -1.12323425606321e-05,
        5.707283228489271e-06,
        3.104608870181641e-07,
        -8.190803148450041e-07,
        5.829586025103651e-08,
        1.018155763923159e-07,
        -9.229782964906567e-09,
        -8.827824139476265e-09,
    ];
    let a = a.clamp(0.0, 27.3);
    let scaled = (1.0 + polynomial((a - 4.0) / (a + 4.0), FIT)) / a.mul_add(2.0, 1.0);
    // The square's rounding error would be magnified by the exponential, so it is carried beside it.
    let square = a * a;
    scaled.mul_add((-a).mul_add(a, square), scaled) * exp(-square)
}

#[inline(always)]
pub(super) fn erfc(x: f64) -> f64 {
    let tail = upper_tail(x.abs());
    choose(x < 0.0, 2.0 - tail, tail)
}

#[inline(always)]
pub(super) fn erf(x: f64) -> f64 {
    /// A Chebyshev fit of `erf(x) / x - 1` up to 1, in powers of `x²`.
    const FIT: [f64; 13] = [
        0.1283791670955126,
        -0.3761263890318375,
        0.11283791670954879,
        -0.026866170645076792,
        0.0052239776248180145,
        -0.000854832698083379,
        0.0001205533111164271,
        -1.4925595266831182e-05,
        1.6461000484121368e-06,
        -1.6350312701054695e-07,
        1.4659775274047436e-08,
        -1.1372848856791674e-09,
        5.957176147748911e-11,
    ];
    choose(x.abs() < 1.0, polynomial(x * x, FIT).mul_add(x, x), (1.0 - upper_tail(x.abs())).copysign(x))
}
