//! The shared functions in float32.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_PI_2, LN_2, LOG2_E};
use std::hint::select_unpredictable as choose;

type F = f32;
type Unsigned = u32;

/// What `LN_2` lacks of the true value.
const LN_2_REST: F = -1.904_654_2e-9;
/// π/2 as a sum.
const QUARTER_TURN: [F; 3] = [FRAC_PI_2, -4.371_139e-8, -1.715_124_5e-15];
/// Up to here, that sum is precise enough.
const CIRCLE_LIMIT: F = 1e5;
const EXP_TERMS: usize = 7;
const LOG_TERMS: usize = 5;
const SINE_TERMS: usize = 4;
const COSINE_TERMS: usize = 5;
const ATAN_TERMS: usize = 10;

include!("functions.rs");

// In float32 throughout, these two would be off by more than 2 ulps.

#[inline(always)]
pub(super) fn asin(x: f32) -> f32 {
    super::double::asin(x.into()) as f32
}

#[inline(always)]
pub(super) fn acos(x: f32) -> f32 {
    super::double::acos(x.into()) as f32
}
