//! What cases share: seeded data, poisoned outputs, and comparisons that say where they failed.

mod compare;
mod number;
mod placed;
mod random;
mod seeds;

pub use compare::{Digest, close, refused, same_bits};
pub use number::{Real, Sample, power_of_two};
pub use placed::{Placed, Placement};
pub use random::Random;
pub use seeds::for_each_seed;
use ulpine::{Array, Device, Element, Result};

/// A row-major array of `shape` on `device` that holds `values`.
pub fn upload<T: Element>(device: &Device, values: &[T], shape: &[usize]) -> Result<Array<T>> {
    device.upload(values)?.reshaped(shape)
}

/// An output in which every element is [`Sample::POISON`], so that one left unwritten is noticed.
pub fn poisoned<T: Sample>(device: &Device, shape: &[usize]) -> Result<Array<T>> {
    upload(device, &vec![T::POISON; shape.iter().product()], shape)
}
