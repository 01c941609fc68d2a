//! What cases share: seeded data, poisoned outputs, and comparisons that say where they failed.

mod compare;
mod number;
mod placed;
mod random;
mod seeds;

pub use compare::{Digest, close, refused, same_arrays, same_bits};
pub use number::{Real, Sample, power_of_two};
pub use placed::{Placed, Placement};
pub use random::Random;
pub use seeds::for_each_seed;
use ulpine::{Array, DType, Device, Element, Fused, Result};

/// A row-major array of `shape` on `device` that holds `values`.
pub fn upload<T: Element>(device: &Device, values: &[T], shape: &[usize]) -> Result<Array<T>> {
    device.upload(values)?.reshaped(shape)
}

/// A row-major array on the CPU of normal numbers, scaled to suit integers too, and cast to `dtype`.
pub fn random_array(random: &mut Random, dtype: DType, shape: &[usize]) -> Result<Array> {
    let normals = upload(&Device::cpu(), &random.normals::<f32>(shape.iter().product()), shape)?;
    Ok(Fused::new(|[x]| (x * 9.0).cast(dtype))?.run(&[(&normals).into()])?.remove(0))
}

/// An output in which every element is [`Sample::POISON`], so that one left unwritten is noticed.
pub fn poisoned<T: Sample>(device: &Device, shape: &[usize]) -> Result<Array<T>> {
    upload(device, &vec![T::POISON; shape.iter().product()], shape)
}
