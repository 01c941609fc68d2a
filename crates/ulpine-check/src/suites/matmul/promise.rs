//! What one output of a product must be: scalar statements of each precision's promise.

use ulpine::{DType, Determinism, Device, Explanation, Precision};

use crate::support::{Real, power_of_two};

/// `ieee` cuts K into segments of this length.
const SEGMENT: usize = 256;

/// The order of `ieee`: each segment is a chain of fused multiply-adds from +0, and the segments are added in order.
macro_rules! ieee_dot {
    ($type:ty, $row:expr, $column:expr) => {{
        let chain = |(row, column): (&[f64], &[f64])| {
            row.iter().zip(column).fold(0.0, |sum, (a, b)| (*a as $type).mul_add(*b as $type, sum))
        };
        $row.chunks(SEGMENT).zip($column.chunks(SEGMENT)).map(chain).reduce(|total, sum| total + sum).unwrap_or(0.0)
    }};
}

/// The references for one output.
#[derive(Clone, Copy, Debug)]
pub(super) struct Expected<T> {
    /// The `ieee` result, to the bit.
    pub ieee: T,
    /// The sum in float64, in which the products of narrower types are exact.
    pub exact: f64,
    /// S: the sum of the products' magnitudes.
    pub magnitude: f64,
}

impl<T: Real> Expected<T> {
    /// `row` and `column` hold values of `T`.
    pub(super) fn of(row: &[f64], column: &[f64]) -> Self {
        let products = row.iter().zip(column).map(|(a, b)| a * b);
        let (exact, magnitude) = products.fold((0.0, 0.0), |(sum, s), product| (sum + product, s + product.abs()));
        let ieee = match T::DTYPE {
            DType::F64 => ieee_dot!(f64, row, column),
            _ => ieee_dot!(f32, row, column).into(),
        };
        Expected { ieee: T::nearest(ieee), exact, magnitude }
    }

    /// The error of `found` as a fraction of S; 0 if it is exact or not finite.
    pub(super) fn relative_error(&self, found: T) -> f64 {
        Some((found.widened() - self.exact).abs() / self.magnitude).filter(|error| error.is_finite()).unwrap_or(0.0)
    }
}

/// How far from the exact result an output that is not `ieee`'s may be.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bound {
    of_magnitude: f64,
    of_result: f64,
    absolute: f64,
}

impl Bound {
    /// The bound of a product over `k` values that used `precision`; `None` if only `ieee`'s bits will do.
    pub(super) fn of<T: Real>(device: &Device, precision: Precision, k: usize) -> Option<Bound> {
        let k = k as f64;
        if T::DTYPE.is_half() {
            // A float32 accumulator that may truncate, and then one rounding, which may be to a subnormal.
            let absolute = power_of_two(if T::DTYPE == DType::F16 { -25 } else { -134 });
            return Some(Bound { of_magnitude: k * power_of_two(-22), of_result: T::ROUNDOFF, absolute });
        }
        let constant = f64::from(device.target().map_or(0, ulpine::error_constant));
        let of_magnitude = match precision {
            Precision::Ieee => return None,
            Precision::Fp32 => (constant + k / 56.0) * power_of_two(-24),
            Precision::Tf32 => 1.5 * power_of_two(-10) + k * power_of_two(-23),
        };
        Some(Bound { of_magnitude, of_result: 0.0, absolute: power_of_two(-150) })
    }

    /// The bound of a product over `k` values that ran as `how` says.
    pub(super) fn of_run<T: Real>(how: &Explanation, k: usize) -> Option<Bound> {
        if T::DTYPE != DType::F64 {
            return Bound::of::<T>(&how.device, how.precision, k);
        }
        // Any order of adding is within K units, and so is the reference.
        let may_reorder = how.policy.precision != Precision::Ieee && how.policy.determinism < Determinism::Invariant;
        may_reorder.then_some(Bound { of_magnitude: k as f64 * power_of_two(-52), of_result: 0.0, absolute: 0.0 })
    }

    pub(super) fn tolerance<T>(&self, expected: &Expected<T>) -> f64 {
        self.of_magnitude * expected.magnitude + self.of_result * expected.exact.abs() + self.absolute
    }
}

/// Whether `found` is `ieee`'s result, or else is finite as that is, and within `bound`.
pub(super) fn is_kept<T: Real>(found: T, expected: &Expected<T>, bound: Option<Bound>) -> bool {
    let is_within = |bound: Bound| (found.widened() - expected.exact).abs() <= bound.tolerance(expected);
    found.canonical_bits() == expected.ieee.canonical_bits()
        || (expected.ieee.widened().is_finite() && bound.is_some_and(is_within))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_is_chains_of_256_from_positive_zero() {
        let sum = |row: &[f64]| Expected::<f32>::of(row, &vec![1.0; row.len()]).ieee;
        let ones_after_a_large_value = [vec![power_of_two(24)], vec![1.0; 511]].concat();
        assert_eq!(sum(&ones_after_a_large_value), 16_777_216.0 + 256.0);
        assert!(sum(&[-0.0]).is_sign_positive());
        assert!(Expected::<f32>::of(&[-1e-30], &[1e-30]).ieee.is_sign_negative());
    }

    #[test]
    fn a_wrong_output_breaks_the_promise() {
        let bound = |precision| Bound::of::<f32>(&Device::cpu(), precision, 128);
        let verdicts = |found, row| {
            Precision::ALL.map(|precision| is_kept(found, &Expected::<f32>::of(&[row], &[1.0]), bound(precision)))
        };
        assert_eq!(verdicts(1024.5, 1024.5), [true; 3]);
        assert_eq!(verdicts(1024.5_f32.next_up(), 1024.5), [false, true, true]);
        assert_eq!(verdicts(1024.0, 1024.5), [false, false, true]);
        for wrong in [1020.0, f32::NAN, f32::INFINITY] {
            assert_eq!(verdicts(wrong, 1024.5), [false; 3]);
        }
        assert_eq!(verdicts(f32::MAX, f64::INFINITY), [false; 3]);
    }
}
