//! Comparisons that say where they failed.

use std::fmt;

use ulpine::{Array, DType, Device, Error, Fused};

use super::{Real, Sample};
use crate::{Checked, Stop, check};

/// Fails at the first element that `is_wrong`, with what `describe` says was expected there.
fn compare<T: Sample>(
    found: &[T],
    len: usize,
    is_wrong: impl Fn(usize) -> bool,
    describe: impl Fn(usize) -> String,
) -> Checked {
    check!(found.len() == len, "found {} elements; expected {len}", found.len());
    let mut wrong = (0..len).filter(|&i| is_wrong(i));
    wrong.next().map_or(Ok(()), |i| {
        let (value, count) = (found[i], 1 + wrong.count());
        let first = format!("element {i} is {value:?} ({:#x}); expected {}", value.bits(), describe(i));
        Err(Stop::failed(format_args!("{first}; {count} of {len} are wrong")))
    })
}

/// Checks that the two have the same bits. Any NaN equals any NaN, but -0 differs from +0.
pub fn same_bits<T: Sample>(found: &[T], expected: &[T]) -> Checked {
    let is_wrong = |i: usize| found[i].canonical_bits() != expected[i].canonical_bits();
    compare(found, expected.len(), is_wrong, |i| format!("{:?} ({:#x})", expected[i], expected[i].bits()))
}

/// [`same_bits`] of two arrays of any type, on any devices.
pub fn same_arrays(found: &Array, expected: &Array) -> Checked {
    let as_type = |array: &Array, dtype| {
        Fused::new(|[x]| x.cast(dtype))?.run(&[(&array.to_device(&Device::cpu())?).into()]).map(|mut all| all.remove(0))
    };
    if found.dtype().is_float() {
        let [found, expected] = [found, expected].map(|array| as_type(array, DType::F64)?.typed::<f64>()?.to_vec());
        return same_bits(&found?, &expected?);
    }
    let [found, expected] = [found, expected].map(|array| as_type(array, DType::I64)?.typed::<i64>()?.to_vec());
    same_bits(&found?, &expected?)
}

/// Checks that element `i` is within `tolerance(i)` of the exact one, or is the same infinity, or that both are NaN.
pub fn close<T: Real>(found: &[T], exact: &[f64], tolerance: impl Fn(usize) -> f64) -> Checked {
    let is_wrong = |i: usize| match exact[i].is_finite() {
        true => !(..=tolerance(i)).contains(&(found[i].widened() - exact[i]).abs()),
        false => found[i].widened().canonical_bits() != exact[i].canonical_bits(),
    };
    compare(found, exact.len(), is_wrong, |i| format!("{:?} within {:.3e}", exact[i], tolerance(i)))
}

/// Checks that a call was refused, with a message that holds each of `words`. A device fault is not a refusal.
pub fn refused<T>(result: ulpine::Result<T>, words: &[&str]) -> Checked {
    match result {
        Ok(_) => Err(Stop::failed(format_args!("the call succeeded; expected an error that mentions {words:?}"))),
        Err(fault @ Error::Device(_)) => Err(fault.into()),
        Err(error) => {
            let message = error.to_string();
            check!(
                words.iter().all(|word| message.contains(word)),
                "the error is {message:?}; expected {words:?} in it"
            );
            Ok(())
        }
    }
}

/// A 64-bit FNV-1a hash of results, in which any NaN equals any NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Digest(pub u64);

impl Digest {
    /// The digest of the little-endian bytes of `values`.
    pub fn of<T: Sample>(values: &[T]) -> Digest {
        let bytes =
            values.iter().flat_map(|value| value.canonical_bits().to_le_bytes().into_iter().take(size_of::<T>()));
        Digest(bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#018x}", self.0)
    }
}
